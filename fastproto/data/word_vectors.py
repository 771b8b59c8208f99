"""Word vectors: GloVe text, word2vec text or binary, and the FewRel toolkit's JSON list."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.data import limits
from fastproto.data.source import DataError, PathLike, Source
from fastproto.data.text import first_and_all, parse_json, read_lines
from fastproto.data.vocabulary import Vocabulary, normal_form

_BLANKS = " \t\n"  # other white space, such as a no-break space, occurs in words
_GAP = re.compile("[ \t]+")
_JSON_START = re.compile(r"\[\s*(\{|\]|$)")  # "[" is also a word
_LINES_AT_ONCE = 20_000
_WORD2VEC_START = re.compile(rb"(\d{1,18}) (\d{1,9}) ?\n[^ ]+ ")
_WRITTEN_NUMBERS = re.compile(rb"[-+.,\w \t]*[\r\n]?")
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")
_LONGEST_WORD = 10_000  # bytes


class WordVectors(NamedTuple):
    vocabulary: Vocabulary
    vectors: Tensor  # (len(vocabulary), E), of unit length; the unknown word's is zero


def read_vectors(path: PathLike) -> WordVectors:
    """Reads GloVe text, word2vec text or binary, or the FewRel toolkit's JSON list.

    Of words that differ in case alone, the one in lower case is kept, or else the first. Unknown words share one
    vector, which starts at zero.
    """
    words, matrix = _parse(Source(path))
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


def _parse(source: Source) -> tuple[list[str], np.ndarray]:
    path = source.path
    if source.start.startswith(_FASTTEXT_MODEL):
        raise DataError(f"{path} is a whole fastText model; use its .vec file, which is word2vec text")
    if _is_binary(source.start):
        return _parse_binary(source)
    first, lines = first_and_all(path, read_lines(source, remedy="save it as UTF-8"))
    return _parse_json(path, lines) if _JSON_START.match(first) else _parse_text(path, lines)


def _is_binary(start: bytes) -> bool:
    """Both of word2vec's formats begin with the count, the size and a word. In text, numerals fill the line."""
    header = _WORD2VEC_START.match(start)
    if header is None:
        return False
    size = int(header[2])
    rest_of_line = _WRITTEN_NUMBERS.match(start, header.end())
    assert rest_of_line is not None
    is_whole_line = rest_of_line[0].endswith((b"\r", b"\n")) or rest_of_line.end() == len(start)
    if is_whole_line and len(rest_of_line[0].split()) >= size:
        return False
    first_vector = start[header.end() : header.end() + 4 * size]
    return not first_vector.isascii() or b"\0" in first_vector


def _parse_binary(source: Source) -> tuple[list[str], np.ndarray]:
    """After the header, each entry is a word, a space and its numbers as float32, and perhaps a line feed."""
    stream = source.stream()
    count, size = map(int, stream.readline().split())
    words = []
    numbers = bytearray()
    for number in range(1, count + 1):
        word = bytes(itertools.islice(_bytes_before_space(stream), _LONGEST_WORD))
        vector = stream.read(4 * size) if size <= limits.LINE else b""
        if len(vector) < 4 * size or len(word) == _LONGEST_WORD:
            raise DataError(
                f"{source.path}: this binary word2vec file is cut short or damaged at word {number} of {count}"
            )
        words.append(word.lstrip(b"\n").decode("utf-8", "replace"))  # word2vec cuts long words inside a character
        numbers += vector
    if not words or stream.read(2).strip():
        raise DataError(f"{source.path}: this binary word2vec file does not hold the {count} vectors that it announces")
    return words, np.frombuffer(numbers, "<f4").reshape(count, size)


def _bytes_before_space(stream: io.BufferedReader) -> Iterator[int]:
    while (byte := stream.read(1)) not in (b" ", b""):
        yield byte[0]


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
