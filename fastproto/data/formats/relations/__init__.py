"""The ways in which a row marks a relation's two entities. They serve in JSON, JSON lines, Parquet and DataFrames.

A layout is a module with `TEXT_KEYS`, the keys that may hold its sentence; `fits(row)`; and `example(row, label)`,
which raises `ValueError` for a bad row.
"""

import warnings
from typing import Any, Protocol

from fastproto.data.examples import Example
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.relations import fewrel, opennre, tacred
from fastproto.data.source import PathLike

_ENTITY_KEYS = {"h", "head", "subj_start"}


class Layout(Protocol):
    TEXT_KEYS: list[str]

    def fits(self, row: dict[str, Any]) -> bool: ...

    def example(self, row: dict[str, Any], label: str) -> Example: ...


LAYOUTS: list[Layout] = [tacred, opennre, fewrel]


def layout_of(path: PathLike, first_row: dict[str, Any], options: ReadOptions) -> Layout | None:
    for layout in LAYOUTS:
        has_text = any(key in first_row for key in layout.TEXT_KEYS)
        if has_text and options.text_column in (None, *layout.TEXT_KEYS) and layout.fits(first_row):
            return layout
    for key in sorted(_ENTITY_KEYS & first_row.keys()):
        if key != "h" or isinstance(first_row[key], dict | list):
            warnings.warn(f"{path}: the entities in {key!r} are in no known layout, and are ignored", stacklevel=2)
    return None
