"""Writes Markdown tables."""

import re

from fastproto.data.text import printable

_WIDEST_PADDING = 100  # a longer cell sticks out, so that it does not lengthen every row


def aligned(table: list[list[str]], left: int) -> list[str]:
    """The lines of a Markdown table whose first `left` columns are text."""
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*table, strict=True)]
    rule = ["-" * width if i < left else "-" * (width - 1) + ":" for i, width in enumerate(widths)]
    pads = [str.ljust if i < left else str.rjust for i in range(len(widths))]
    return [
        f"| {' | '.join(pad(cell, width) for cell, pad, width in zip(cells, pads, widths, strict=True))} |"
        for cells in [table[0], rule, *table[1:]]
    ]


def escaped(text: str) -> str:
    """A user's text, as a cell that shows just that."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(printable(text).split()))
