"""The kinds of labelled example (a sentence, a ready-made vector and an image), and the arrays that hold many."""

from bisect import bisect_left
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fastproto.data.lazy_rows import ArrayRows

Span = tuple[int, int]  # the first token, and one past the last
Examples = Sequence[Any]  # all `Example`, all `Embedded`, or all `ImageFile`

TEXTS = "texts"
VECTORS = "ready-made vectors"
IMAGES = "images"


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
    """An example that is already a vector, a feature map (T, D), or whatever array an own encoder takes."""

    vector: np.ndarray
    label: str = ""
    text: str | None = None

    def as_text(self) -> str:
        return self.text or ""

    def as_written(self) -> str:
        return self.as_text()


class ImageFile(NamedTuple):
    """A PNG or JPEG file, as `read_examples` gives it. Its pixels are read when they are needed.

    They are turned upright by their EXIF data. What is transparent becomes white, or black if the picture itself is all
    white. In the results of `predict`, an image's `text` is its path.
    """

    path: str  # absolute
    label: str
    text: str  # the path as the user gave it
    size: tuple[int, int]  # its width and height, once it is upright
    digest: bytes  # the file's SHA-256
    thumbnail: bytes  # by which a copy is found that was resized or saved again

    def as_text(self) -> str:
        return self.text

    def as_written(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"ImageFile({self.text!r}, label={self.label!r})"


class Labels(NamedTuple):
    """The labels of M rows."""

    names: list[Any]  # the distinct ones, in the order of their first rows
    numbers: np.ndarray  # (M), each row's place among those

    @classmethod
    def of(cls, labels: Sequence[Any] | np.ndarray) -> "Labels":
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "iufbUS":
            names, first_rows, numbers = np.unique(labels, return_index=True, return_inverse=True)
            order = first_rows.argsort()
            return cls(names[order].tolist(), order.argsort()[numbers])
        number_of: dict[Any, int] = {}
        # Tensors hash by their identity, so each would be a class of its own.
        values = (label.item() if type(label) is torch.Tensor else label for label in labels)
        numbers = np.fromiter((number_of.setdefault(x, len(number_of)) for x in values), np.int64, len(labels))
        return cls(list(number_of), numbers)

    def select(self, rows: np.ndarray) -> "Labels":
        kept = Labels.of(self.numbers[rows])
        return Labels([self.names[number] for number in kept.names], kept.numbers)

    def rows_among(self, wanted: Container[Any]) -> np.ndarray:
        """The rows that have one of these labels."""
        return np.flatnonzero(np.array([name in wanted for name in self.names], dtype=bool)[self.numbers])

    def renamed(self, names: Sequence[Any]) -> "Labels":
        """With another name in the place of each. Classes that get the same name become one."""
        merged = Labels.of(names)
        return Labels(merged.names, merged.numbers[self.numbers])

    def followed_by(self, other: "Labels") -> "Labels":
        numbers = np.concatenate([self.numbers, other.numbers + len(self.names)])
        return Labels([], numbers).renamed([*self.names, *other.names])

    def as_array(self) -> np.ndarray:
        """Each row's label: numbers as int64, and any others as references to their names."""
        are_numbers = all(type(name) is int and abs(name) < 1 << 63 for name in self.names)
        return np.fromiter(self.names, np.int64 if are_numbers else object)[self.numbers]


@dataclass(frozen=True, eq=False, repr=False)
class EmbeddedRows(Sequence[Embedded]):
    """Many `Embedded`, held in arrays. There is no Python object for a row until it is asked for."""

    features: ArrayRows
    labels: Labels
    texts: np.ndarray | None = None  # of objects

    def __len__(self) -> int:
        return len(self.labels.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.select(np.arange(*index.indices(len(self))))
        row = range(len(self))[index]
        vector = self.features.as_stored(row)
        label = self.labels.names[self.labels.numbers[row]]
        return Embedded(vector.float().numpy(), label, None if self.texts is None else self.texts[row])

    def select(self, rows: np.ndarray) -> "EmbeddedRows":
        texts = None if self.texts is None else self.texts[rows]
        return EmbeddedRows(self.features.select(torch.tensor(rows)), self.labels.select(rows), texts)

    def followed_by(self, other: "EmbeddedRows") -> "EmbeddedRows":
        texts = None
        if self.texts is not None or other.texts is not None:
            texts = np.concatenate([np.full(len(x), None) if x.texts is None else x.texts for x in (self, other)])
        return EmbeddedRows(self.features.followed_by(other.features), self.labels.followed_by(other.labels), texts)


def labels_of(examples: Examples) -> Any:
    """Each example's label, in a list or an array."""
    return examples.labels.as_array() if isinstance(examples, EmbeddedRows) else [x.label for x in examples]


def numbered_labels(examples: Examples) -> Labels:
    return examples.labels if isinstance(examples, EmbeddedRows) else Labels.of(labels_of(examples))


def selected(examples: Examples, rows: np.ndarray) -> Examples:
    """The examples at these distinct, ascending rows."""
    if len(rows) == len(examples):
        return examples
    return examples.select(rows) if isinstance(examples, EmbeddedRows) else [examples[row] for row in rows.tolist()]


def kind_of(examples: Examples) -> str:
    """TEXTS, VECTORS or IMAGES. They must all be of one kind."""
    types = {Embedded} if isinstance(examples, EmbeddedRows) and examples else set(map(type, examples))
    found = {VECTORS if issubclass(x, Embedded) else IMAGES if issubclass(x, ImageFile) else TEXTS for x in types}
    kinds = [kind for kind in (TEXTS, VECTORS, IMAGES) if kind in found]
    if not kinds:
        raise ValueError("there are no examples")
    if len(kinds) > 1:
        raise ValueError(f"the examples mix {kinds[0]} with {kinds[1]}")
    return kinds[0]
