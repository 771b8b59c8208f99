"""An encoder's results on disk, by content: one SQLite file for each model."""

import hashlib
import os
import sqlite3
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from fastproto.settings.cache import cache_folder

_KEYS_A_QUERY = 500
_DEFAULT_GIGABYTES = 4

_is_storing = ContextVar("is_storing", default=True)


class DamagedCacheWarning(UserWarning):
    """The commands stop at it. A program that calls the library goes on without the cache."""


def size_limit() -> float:
    """The bytes that all the cache's files may take together."""
    text = os.environ.get("FASTPROTO_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise ValueError(f"FASTPROTO_CACHE_GB must be a positive number, got {text!r}")


@contextmanager
def storing(is_on: bool) -> Iterator[None]:
    """While this is off, the cache is only read."""
    token = _is_storing.set(is_on)
    try:
        yield
    finally:
        _is_storing.reset(token)


def key_of(kind: str, ids: np.ndarray) -> bytes:
    return hashlib.sha256(kind.encode() + ids.astype("<i8").tobytes()).digest()[:20]


class VectorCache:
    """A cache that cannot be used warns once and is then empty. An entry whose checksum fails is computed again."""

    def __init__(self, fingerprint: str) -> None:
        folder = cache_folder()
        name = hashlib.sha256(fingerprint.encode()).hexdigest()[:24]
        self.path = None if folder is None else folder / f"vectors-1-{name}.sqlite"

    @contextmanager
    def _open(self, path: Path) -> Iterator[sqlite3.Connection]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, checksum INTEGER, value BLOB)")
            yield database

    def _give_up(self, error: Exception) -> None:
        warnings.warn(
            f"the vector cache {self.path} cannot be used ({error}); delete it, or set FASTPROTO_CACHE to another "
            "folder or to off",
            DamagedCacheWarning if type(error) in (sqlite3.DatabaseError, TypeError) else UserWarning,
            stacklevel=2,
        )
        self.path = None

    def get(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        found: dict[bytes, np.ndarray] = {}
        # A single query that is not to be kept is seldom there, and opening the file would add 3% to its time.
        if self.path is None or (len(keys) == 1 and not _is_storing.get()):
            return found
        try:
            with self._open(self.path) as database:
                for start in range(0, len(keys), _KEYS_A_QUERY):
                    some = keys[start : start + _KEYS_A_QUERY]
                    rows = database.execute(f"SELECT * FROM vectors WHERE key IN ({','.join('?' * len(some))})", some)
                    for key, checksum, value in rows:
                        if zlib.crc32(value) == checksum:
                            found[key] = np.frombuffer(value, "<f4")
        except (sqlite3.Error, OSError, TypeError) as error:
            self._give_up(error)
        return found

    def put(self, values: Mapping[bytes, np.ndarray]) -> None:
        if self.path is None or not _is_storing.get():
            return
        limit = size_limit()
        blobs = ((key, value.astype("<f4").tobytes()) for key, value in values.items())
        try:
            with self._open(self.path) as database:
                database.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", ((k, zlib.crc32(b), b) for k, b in blobs))
            self._shrink(self.path, limit)
        except (sqlite3.Error, OSError) as error:
            self._give_up(error)

    def _shrink(self, path: Path, limit: float) -> None:
        """Other models' files go first, the oldest first. Then this one drops its oldest entries, to half the limit."""
        with suppress(FileNotFoundError):  # another process is doing the same
            files = {file: file.stat() for file in path.parent.glob("vectors-1-*.sqlite")}
            total = sum(status.st_size for status in files.values())
            for other in sorted(files.keys() - {path}, key=lambda file: files[file].st_mtime):
                if total > limit:
                    other.unlink()
                    total -= files[other].st_size
            if total > limit:
                with self._open(path) as database:
                    (count,) = database.execute("SELECT COUNT(*) FROM vectors").fetchone()
                    dropped = count - int(count * limit / 2 / total)
                    oldest = "SELECT rowid FROM vectors ORDER BY rowid LIMIT ?"
                    database.execute(f"DELETE FROM vectors WHERE rowid IN ({oldest})", [dropped])
                    database.commit()
                    database.execute("VACUUM")
