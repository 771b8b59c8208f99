"""Tells the user that texts were longer than an encoder reads."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar


class CutTexts:
    """Counts over several calls of an encoder, so that the user is told once."""

    def __init__(self) -> None:
        self.cut = 0
        self.rows: Sequence[int] = ()  # the places of the texts that the last call cut
        self.total = 0
        self.limit = 0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    def report(self) -> None:
        if self.cut:
            text = f"{self.cut:,} of {self.total:,} texts were cut to the {self.limit:,} tokens that the encoder reads"
            warnings.warn(text, stacklevel=2)


_collector: ContextVar[CutTexts | None] = ContextVar("collector", default=None)


def note_cuts(rows: Sequence[int], total: int, limit: int) -> None:
    """An encoder calls this whenever it has tokenized. Unless someone is collecting, the user is told at once."""
    collector = _collector.get()
    counts = collector or CutTexts()
    counts.cut += len(rows)
    counts.rows = rows
    counts.total += total
    counts.limit = limit
    if collector is None:
        counts.report()
