"""When two examples are the same one. An identity is made of digests, so it holds no text."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastproto.data.arrays import stacked
from fastproto.data.examples import IMAGES, TEXTS, VECTORS, Example, Examples, kind_of
from fastproto.data.lazy_rows import LazyRows

UNKNOWN = 0  # in place of a digest, for an example that an early file holds without its text
_DIGEST_BYTES = 8
_NUMBERS_AT_ONCE = 1 << 15
_NO_LETTER = re.compile(r"[\W_]")


class Identities(NamedTuple):
    """Two digests for each of M examples, as int64."""

    exact: np.ndarray  # of its text and entities, of its vector, or of its image's file
    loose: np.ndarray  # the same, without a text's case, spacing and punctuation

    def select(self, rows: np.ndarray) -> "Identities":
        return Identities(self.exact[rows], self.loose[rows])

    def followed_by(self, other: "Identities") -> "Identities":
        return Identities(np.concatenate([self.exact, other.exact]), np.concatenate([self.loose, other.loose]))


def identities_of(examples: Examples) -> Identities:
    """A label is no part of an identity, and nor is the caption of a vector."""
    kind = kind_of(examples) if len(examples) else TEXTS
    if kind == IMAGES:
        digests = _digests(image.digest for image in examples)
        return Identities(digests, digests)
    if kind == VECTORS:
        digests = vector_digests(stacked(examples).features.flattened())
        return Identities(digests, digests)
    return Identities(_digests(map(_exact_form, examples)), _digests(map(_loose_form, examples)))


def first_rows(digests: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The rows that repeat no earlier row of their class, in ascending order."""
    order = np.lexsort((classes, digests))
    is_first = np.ones(len(order), dtype=bool)
    is_first[1:] = (np.diff(digests[order]) != 0) | (np.diff(classes[order]) != 0)
    return np.sort(order[is_first | (digests[order] == UNKNOWN)])


def _digests(contents: Iterator[bytes]) -> np.ndarray:
    joined = bytearray()
    for content in contents:
        joined += hashlib.sha256(content).digest()[:_DIGEST_BYTES]
    return np.frombuffer(joined, dtype="<i8")


def vector_digests(vectors: Tensor | LazyRows) -> np.ndarray:
    """Each float32's bits are scrambled by a factor for its position, and summed. A hash of each row would be slow."""
    features = vectors.shape[1]
    factors = np.frombuffer(hashlib.shake_128(b"fastproto").digest(8 * features), dtype="<u8") | np.uint64(1)
    digests = np.empty(len(vectors), dtype=np.uint64)
    step = max(1, _NUMBERS_AT_ONCE // features)
    for start in range(0, len(vectors), step):
        numbers = vectors[start : start + step].numpy() + np.float32(0)  # turns −0 into 0
        words = numbers.view(np.uint32) * factors
        words ^= words >> np.uint64(32)
        digests[start : start + step] = words @ factors + factors[:1].sum()  # so that zeros are not UNKNOWN
    return digests.view(np.int64)


def _parts(example: Example) -> list[str]:
    """A plain text is one part. A relation has its sentence, and for each entity what precedes it and its words."""
    if example.head is None or example.tail is None:
        return [example.as_text()]
    spans = [(0, len(example.tokens)), (0, example.head[0]), example.head, (0, example.tail[0]), example.tail]
    return [" ".join(example.tokens[start:stop]) for start, stop in spans]


def _exact_form(example: Example) -> bytes:
    return json.dumps(_parts(example)).encode()


def _loose_form(example: Example) -> bytes:
    """A text of punctuation alone, such as ":)", keeps it."""
    parts = [unicodedata.normalize("NFKC", part).casefold() for part in _parts(example)]
    bare = [_NO_LETTER.sub(_unless_punctuation, part) for part in parts]
    return json.dumps(bare if bare[0] else parts).encode()


def _unless_punctuation(match: re.Match[str]) -> str:
    """Symbols, such as emoji, and the marks that are vowels in many scripts carry meaning."""
    return match[0] if unicodedata.category(match[0])[0] in "SM" else ""
