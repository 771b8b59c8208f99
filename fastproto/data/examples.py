"""A labelled sentence, and how it is cut to a length."""

from bisect import bisect_left
from dataclasses import dataclass, field

Span = tuple[int, int]  # the first token, and one past the last


@dataclass(frozen=True, slots=True)
class Example:
    """`head` and `tail` are a relation's two entities; plain text has neither."""

    tokens: tuple[str, ...]
    label: str
    head: Span | None = None
    tail: Span | None = None
    text: str | None = field(default=None, compare=False, repr=False)  # as it was written, if that is known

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

    def cut(self, length: int) -> "Example":
        """At most `length` tokens: the first ones if they hold both entities, else a window that does, else the
        tokens nearest to either entity."""
        if len(self.tokens) <= length:
            return self
        if self.head is None or self.tail is None:
            return Example(self.tokens[:length], self.label)
        spans = self.head, self.tail
        first, end = min(self.head[0], self.tail[0]), max(self.head[1], self.tail[1])
        if end - first <= length:
            start = 0 if end <= length else min((first + end - length) // 2, len(self.tokens) - length)
            kept = list(range(start, start + length))
        else:

            def remoteness(i: int) -> tuple[int, int]:
                return min((max(a - i, i - b + 1, 0), abs(i - a)) for a, b in spans)

            kept = sorted(sorted(range(len(self.tokens)), key=remoteness)[:length])
        return self.keeping(kept)

    def keeping(self, positions: list[int]) -> "Example":
        """The tokens at these ascending positions, with the entities renumbered."""
        head, tail = (
            s and (bisect_left(positions, s[0]), bisect_left(positions, s[1])) for s in (self.head, self.tail)
        )
        return Example(tuple(self.tokens[i] for i in positions), self.label, head, tail)
