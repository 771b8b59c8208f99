"""The lines of dashes that Markdown and databases draw under a table's header and round the table."""

import re
from collections.abc import Sequence
from typing import Any

_DASH = r"[-=_\u2013\u2014\u2500\u2550]"
_DRAWING = re.compile(r"[-=_\u2013\u2014\u2500-\u257f:+|\s]*")
_ANY_DASH = re.compile(_DASH)
_LONG_DASH = re.compile(f"{_DASH}{{3,}}")


def is_ruler(cells: Sequence[Any], is_under_header: bool = False) -> bool:
    """Anywhere else than under the header, a few dashes may be someone's text, so two long runs are needed."""
    drawn = []
    for cell in cells:
        if isinstance(cell, str) and _DRAWING.fullmatch(cell):
            drawn += cell.split()
        elif not (cell is None or (isinstance(cell, float) and cell != cell)):
            return False
    if is_under_header:
        return any(map(_ANY_DASH.search, drawn))
    return len(_LONG_DASH.findall(" ".join(drawn))) > 1
