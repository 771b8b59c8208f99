"""The two kinds of labelled example: a sentence, and a ready-made vector."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Span = tuple[int, int]  # the first token, and one past the last
Examples = Sequence[Any]  # all `Example`, or all `Embedded`


@dataclass(frozen=True, slots=True)
class Example:
    """A sentence. `head` and `tail` are a relation's two entities; plain text has neither."""

    tokens: Sequence[str]  # a tuple, except that a very long text is split on demand
    label: str
    head: Span | None = None
    tail: Span | None = None
    text: str | None = field(default=None, compare=False, repr=False)  # before it was split, if that is known
    original: str | None = field(default=None, compare=False, repr=False)  # before `text` was stripped and composed

    def __post_init__(self) -> None:
        if isinstance(self.tokens, str):
            raise TypeError("tokens must be a sequence of words, not one string; split it first")
        if not self.tokens:
            raise ValueError("the sentence has no tokens")
        if (self.head is None) != (self.tail is None):
            raise ValueError("the sentence needs both a head and a tail entity, or neither")
        for name, span in [("head", self.head), ("tail", self.tail)]:
            if span is not None and not 0 <= span[0] < span[1] <= len(self.tokens):
                raise ValueError(f"the {name} entity is empty or lies outside the {len(self.tokens)} tokens")

    def as_text(self) -> str:
        """The text, or else the tokens joined by spaces."""
        return self.text or " ".join(self.tokens)

    def as_written(self) -> str:
        """Exactly what the user gave, for output."""
        return self.original or self.as_text()

    def cut(self, length: int) -> "Example":
        """Keeps at most `length` tokens.

        These are the first tokens if they hold both entities, else a window that does, else the tokens nearest to
        either entity.
        """
        if len(self.tokens[: length + 1]) <= length:
            return self
        if self.head is None or self.tail is None:
            return Example(self.tokens[:length], self.label)
        spans = self.head, self.tail
        first = min(start for start, _ in spans)
        end = max(stop for _, stop in spans)
        if end - first <= length:
            centred = (first + end - length) // 2
            window_start = 0 if end <= length else min(centred, len(self.tokens) - length)
            return self.keeping(list(range(window_start, window_start + length)))

        def remoteness(i: int) -> tuple[int, int]:
            """The distance to the nearer entity, and then to that entity's first token."""
            return min((max(start - i, i - stop + 1, 0), abs(i - start)) for start, stop in spans)

        nearest = sorted(range(len(self.tokens)), key=remoteness)[:length]
        return self.keeping(sorted(nearest))

    def keeping(self, positions: list[int]) -> "Example":
        """The tokens at these ascending positions, with the entities renumbered."""

        def renumbered(span: Span | None) -> Span | None:
            return span and (bisect_left(positions, span[0]), bisect_left(positions, span[1]))

        tokens = tuple(self.tokens[i] for i in positions)
        return Example(tokens, self.label, renumbered(self.head), renumbered(self.tail))


class Embedded(NamedTuple):
    """An example that is already a vector."""

    vector: np.ndarray
    label: str = ""
    text: str | None = None

    def as_text(self) -> str:
        return self.text or ""

    def as_written(self) -> str:
        return self.as_text()


def are_vectors(examples: Examples) -> bool:
    """Whether these are ready-made vectors. They must all be of one kind."""
    kinds = {issubclass(kind, Embedded) for kind in set(map(type, examples))}
    if not kinds:
        raise ValueError("there are no examples")
    if len(kinds) > 1:
        raise ValueError("the examples mix texts with ready-made vectors")
    return kinds.pop()
