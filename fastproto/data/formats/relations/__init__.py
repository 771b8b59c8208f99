"""The ways in which a row marks a relation's two entities. They serve in JSON, JSON lines, Parquet and DataFrames.

A layout is a module with `TEXT_KEYS`, the keys that may hold its sentence; `fits(row)`; and `example(row, label)`,
which raises `ValueError` for a bad row.
"""

import re
from collections.abc import Sequence
from typing import Any, Protocol

from fastproto.data.examples import Example
from fastproto.data.formats.options import ReadOptions
from fastproto.data.formats.relations import fewrel, opennre, tacred
from fastproto.data.formats.tables.cells import is_list, is_missing
from fastproto.data.formats.tables.names import listed, plain
from fastproto.data.source import DataError, PathLike
from fastproto.data.tokenizer import ENTITY_TAG

# What data sets call a relation's two entities, and what they add to those names, as in subj_start or h.pos.
_ENTITY_PAIRS = [("h", "t"), ("head", "tail"), ("subj", "obj"), ("subject", "object"), ("e1", "e2")]
_ENTITY_PAIRS += [("ent1", "ent2"), ("entity1", "entity2"), ("arg1", "arg2"), ("entities", "relation")]
_ENTITY_DETAIL = re.compile(r"(?:[ .](?:start|end|pos|position|span|idx|index|name|text|word|mention|entity))+$")


class Layout(Protocol):
    TEXT_KEYS: list[str]

    def fits(self, row: dict[str, Any]) -> bool: ...

    def example(self, row: dict[str, Any], label: str) -> Example: ...


LAYOUTS: list[Layout] = [tacred, opennre, fewrel]


def layout_of(rows: Sequence[dict[str, Any]], options: ReadOptions) -> Layout | None:
    """The layout of any of a table's first rows."""
    for layout in LAYOUTS:
        has_text = any(key in rows[0] for key in layout.TEXT_KEYS)
        is_wanted = len(options.text_columns) < 2 and all(plain(x) in layout.TEXT_KEYS for x in options.text_columns)
        if has_text and is_wanted and any(map(layout.fits, rows)):
            return layout
    return None


def refuse_unplaced_entities(
    path: PathLike, rows: Sequence[dict[str, Any]], texts: Sequence[str], options: ReadOptions
) -> None:
    """For rows in no layout. Without its entities, a sentence with several relations is the same example for each.

    `texts` are the keys of the sentence, in which tags may place the entities after all.
    """
    cells = (row.get(key) for row in rows for key in texts)
    if options.ignore_entities or any(isinstance(cell, str) and ENTITY_TAG.search(cell) for cell in cells):
        return
    keys = dict.fromkeys(key for row in rows for key in row if key not in texts)
    stems = {key: _ENTITY_DETAIL.sub("", plain(key)).replace(" ", "") for key in keys}
    for pair in _ENTITY_PAIRS:
        found = [key for key in keys if stems[key] in pair and any(_is_given(row.get(key)) for row in rows)]
        is_structured = pair[0] in ("h", "head") and any(
            isinstance(row.get(key), dict) for key in found for row in rows
        )
        if is_structured or {stems[key] for key in found} == set(pair):
            raise DataError(
                f"{path}: the entities of {listed(found)} cannot be placed in the text. Mark them in it as "
                f"<e1>...</e1> and <e2>...</e2>, use the JSON of TACRED, OpenNRE or FewRel, or pass "
                f"{options.argument('ignore_entities', True)} to read the texts alone"
            )


def _is_given(cell: Any) -> bool:
    return len(cell) > 0 if is_list(cell) else not is_missing(cell) and cell != ""
