"""From words to the tensors that the models read."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.data.examples import Example

UNKNOWN = 0  # the id of every word that a vocabulary lacks, and of padding


def normal_form(word: str) -> str:
    return word.lower() if word.isascii() else unicodedata.normalize("NFC", word).lower()


class Sentences(NamedTuple):
    """A batch of sentences, with any leading dimensions."""

    words: Tensor  # (..., T), word ids
    mask: Tensor  # (..., T), true on real tokens
    head: Tensor | None = None  # (...), the position of the head entity's first token; None for plain text
    tail: Tensor | None = None

    def select(self, index: Any) -> "Sentences":
        """Indexes the leading dimensions: an (N, K) tensor of row numbers gives a support set."""
        return self.map(lambda x: x[index])

    def to(self, device: torch.device | str) -> "Sentences":
        return self.map(lambda x: x.to(device))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Sentences":
        head, tail = (None if x is None else function(x) for x in (self.head, self.tail))
        return Sentences(function(self.words), function(self.mask), head, tail)


class Vocabulary:
    """Words in lower case, numbered from 1."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = [normal_form(word) for word in words]
        self._ids = {word: i for i, word in enumerate(self.words, 1)}

    @classmethod
    def from_examples(cls, examples: Iterable[Example]) -> "Vocabulary":
        """The words that occur twice or more. The rest train the vector of the unknown word."""
        counts = Counter(normal_form(token) for example in examples for token in example.tokens)
        return cls(sorted(word for word, count in counts.items() if count > 1))

    def __len__(self) -> int:
        """The number of ids, the unknown word's included."""
        return len(self.words) + 1

    def __getitem__(self, word: str) -> int:
        return self._ids.get(normal_form(word), UNKNOWN)

    def __contains__(self, word: str) -> bool:
        return self[word] != UNKNOWN

    def encode(self, examples: Sequence[Example], max_length: int = 40) -> Sentences:
        """M examples as `Sentences` (M, T), cut to `max_length` and padded to the longest."""
        if max_length < 2:
            raise ValueError(f"max_length must be at least 2, got {max_length}")
        cut = [example.cut(max_length) for example in examples]
        lengths = np.array([len(example.tokens) for example in cut], dtype=np.int64)
        mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        words = np.full(mask.shape, UNKNOWN, dtype=np.int64)
        words[mask] = [self[token] for example in cut for token in example.tokens]
        starts = [(example.head[0], example.tail[0]) for example in cut if example.head and example.tail]
        if 0 < len(starts) < len(cut):
            plain = next(example for example in cut if example.head is None)
            raise ValueError(
                f"{len(cut) - len(starts)} of {len(cut)} sentences have no entities and the rest do; the first is "
                f"{' '.join(plain.tokens)[:60]!r}, in class {plain.label!r}"
            )
        entities = torch.tensor(starts).unbind(1) if starts else ()
        return Sentences(torch.from_numpy(words), torch.from_numpy(mask), *entities)


def unknown_share(sentences: Sentences) -> float:
    """The share of tokens that are the unknown word."""
    return (sentences.words[sentences.mask] == UNKNOWN).double().mean().item()
