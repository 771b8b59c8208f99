"""The table of file formats.

A format is a module with two functions. `recognises(file, options)` says whether a `DataFile` is of this format, and
`read(file, options)` gives its examples in order, with None for a query whose text is empty.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from fastproto.data.formats import delimited, embeddings, fewrel, json_document, json_lines, semeval
from fastproto.data.formats.file import DataFile
from fastproto.data.formats.options import ReadOptions


class Format(Protocol):
    def recognises(self, file: DataFile, options: ReadOptions) -> bool: ...

    def read(self, file: DataFile, options: ReadOptions) -> Iterable[Any]: ...


# The first format that recognises a file reads it. Binary formats come before those that look at lines, and the last
# takes any text.
FORMATS: list[Format] = [
    embeddings,
    json_lines,
    fewrel,
    json_document,
    semeval,
    delimited,
]


def format_of(file: DataFile, options: ReadOptions) -> Format:
    return next(candidate for candidate in FORMATS if candidate.recognises(file, options))
