"""Word vectors: GloVe text, word2vec text, and the FewRel toolkit's JSON list."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.data.text import DataError, PathLike, first_and_all, parse_json
from fastproto.data.vocabulary import Vocabulary, normal_form

_BLANKS = " \t\n"  # other white space, such as a no-break space, occurs in words
_GAP = re.compile("[ \t]+")
_JSON_START = re.compile(r"\[\s*(\{|\]|$)")  # "[" is also a word
_LINES_AT_ONCE = 20_000


class WordVectors(NamedTuple):
    vocabulary: Vocabulary
    vectors: Tensor  # (len(vocabulary), E), of unit length; the unknown word's is zero


def read_vectors(path: PathLike) -> WordVectors:
    """Of words that differ in case alone, the one in lower case is kept, or else the first."""
    first, lines = first_and_all(path)
    parse = _parse_json if _JSON_START.match(first) else _parse_text
    words, matrix = parse(path, lines)
    broken = np.flatnonzero(~np.isfinite(matrix).all(1))
    if len(broken):
        raise DataError(f"{path}: the vector of {words[broken[0]]!r} holds NaN or infinity")
    rows: dict[str, int] = {}
    for row, word in enumerate(words):
        key = normal_form(word)
        if key not in rows or (word == key and words[rows[key]] != key):
            rows[key] = row
    vectors = torch.zeros(len(rows) + 1, matrix.shape[1])
    vectors[1:] = torch.from_numpy(matrix[list(rows.values())])
    return WordVectors(Vocabulary(rows), torch.nn.functional.normalize(vectors, out=vectors))


def _parse_json(path: PathLike, lines: Iterable[str]) -> tuple[list[str], np.ndarray]:
    words = []
    vectors = []
    for number, entry in enumerate(parse_json(path, lines, number=float), 1):
        match entry:
            case {"word": str(word), "vec": [_, *_] as vector} if {*map(type, vector)} <= {float, int}:
                words.append(word)
                vectors.append(vector)
            case _:
                raise DataError(f'{path}, entry {number}: expected {{"word": text, "vec": [numbers]}}')
        if len(vector) != len(vectors[0]):
            raise DataError(f"{path}, entry {number}: {len(vector)} numbers, where the first has {len(vectors[0])}")
    if not words:
        raise DataError(f"{path} holds no vectors")
    return words, np.array(vectors, dtype=np.float32)


def _parse_text(path: PathLike, lines: Iterable[str]) -> tuple[list[str], np.ndarray]:
    filled: Iterator[tuple[int, str]] = ((n, text) for n, line in enumerate(lines, 1) if (text := line.strip(_BLANKS)))
    number, line = next(filled)
    fields = _GAP.split(line)
    if len(fields) == 2 and all(field.isdecimal() and len(field) < 19 for field in fields):  # word2vec's header
        announced, size = map(int, fields)
    else:
        announced = None
        size = len(fields) - 1
        filled = itertools.chain([(number, line)], filled)
    if size == 0:
        raise DataError(
            f"{path}, line {number}: expected a word and its numbers, with spaces between; got {line[:60]!r}"
        )
    words: list[str] = []
    blocks = []
    while chunk := list(itertools.islice(filled, _LINES_AT_ONCE)):
        try:
            names, numbers = zip(*(_GAP.split(line, 1) for _, line in chunk), strict=True)
            block = np.loadtxt(numbers, np.float32, comments=None, ndmin=2).reshape(len(chunk), size)
        except ValueError:
            names, numbers = zip(*(_parse_line(path, number, line, size) for number, line in chunk), strict=True)
            block = np.array(numbers, dtype=np.float32)
        words += names
        blocks.append(block)
    if not words or announced not in (None, len(words)):
        raise DataError(f"{path}: the header announces {announced} vectors, and the file holds {len(words)}")
    return words, np.concatenate(blocks)


def _parse_line(path: PathLike, number: int, line: str, size: int) -> tuple[str, list[float]]:
    """Slower than NumPy, but it names a bad line, and reads the words with spaces that large GloVe files have."""
    fields = _GAP.split(line)
    word = fields[:-size]
    values = fields[-size:]
    if not word or (len(word) > 1 and all(map(_is_number, word[1:]))):
        raise DataError(f"{path}, line {number}: {len(fields) - 1} numbers, where {size} were expected")
    for value in values:
        if not _is_number(value):
            raise DataError(f"{path}, line {number}: {value[:30]!r} is not a number")
    return " ".join(word), [float(value) for value in values]


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
