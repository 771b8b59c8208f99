"""A table's column `split`, which divides its rows as the keys of a JSON object or subfolders do."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.tables.names import plain
from fastproto.data.labels import caseless
from fastproto.data.source import DataError, PathLike

SPLIT = "split"

Item = TypeVar("Item")


def in_chosen_splits(path: PathLike, rows: Iterable[tuple[str, str, Item]], options: ReadOptions) -> Iterator[Item]:
    """Each row is its place, its split and what to give for it. If there are several splits, the user has to choose."""
    wanted = set(options.splits)
    if options.parts and wanted <= set(map(plain, options.parts)):  # they may have been meant for the parts alone
        rows = list(rows)
        wanted &= {plain(split) for _, split, _ in rows}
    rows = iter(rows)
    found: dict[str, str] = {}
    for place, split, item in rows:
        name = _name_of(split, wanted)
        found.setdefault(name, split)
        if not wanted and len(found) > 1:
            for _, later_split, _ in rows:
                found.setdefault(plain(later_split), later_split)
            raise options.unchosen_splits(path, found.values())
        if wanted and not split:
            raise DataError(f"{path}, {place}: the split is empty; fill in or delete the row")
        if not wanted or name in wanted:
            yield item
    options.check_splits(path, found)


def _name_of(split: str, wanted: set[str]) -> str:
    """A slip such as `train.` must not take a row out of its split."""
    without_slips = plain(caseless(split))
    return without_slips if without_slips in wanted else plain(split)
