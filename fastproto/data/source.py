"""A user's file as bytes. It is unpacked if it is gzip, and it is read once, so it may be a pipe."""

import functools
import gzip
import io
import itertools
import os
import zlib
from collections.abc import Iterator
from typing import IO, Any

from fastproto.data import limits

PathLike = str | os.PathLike[str]

_GZIP = b"\x1f\x8b"
_BLOCK = 1 << 20


class DataError(ValueError):
    """A file cannot be read. The message names it, and the line where there is one."""


def check_unpacked(path: PathLike, size: int) -> None:
    """Raises if the compressed file at `path` unpacks to too much. `size` is a lower bound, in bytes."""
    try:
        limits.check_unpacked(size, os.path.getsize(path))
    except ValueError as error:
        raise DataError(f"{path}: {error}") from None


class Source:
    """The file is opened on first use. Anyone may look at `start`, and then one reader may use `stream`."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self._blocks = _blocks_of(path)

    @functools.cached_property
    def start(self) -> bytes:
        """The first `limits.START` bytes, which are all of most files."""
        return next(self._blocks, b"")

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_JoinedBlocks(itertools.chain([self.start], self._blocks)), _BLOCK)


def _blocks_of(path: PathLike) -> Iterator[bytes]:
    with open(path, "rb") as file:
        try:
            content = _unpacked(path, file) if file.peek(2).startswith(_GZIP) else file
            yield content.read(limits.START)
            yield from iter(functools.partial(content.read, _BLOCK), b"")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{path} is a damaged gzip file: {error}") from None


def _unpacked(path: PathLike, file: IO[bytes]) -> gzip.GzipFile:
    """Unpacking is much faster than parsing, so a first pass finds damage or too great a size at once."""
    content = gzip.GzipFile(fileobj=file)
    if file.seekable():
        while content.read(limits.START):
            check_unpacked(path, content.tell())
        content.rewind()
    return content


class _JoinedBlocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.blocks = blocks
        self.unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self.unread:
            self.unread = memoryview(next(self.blocks, b""))
        count = min(len(buffer), len(self.unread))
        buffer[:count] = self.unread[:count]
        self.unread = self.unread[count:]
        return count
