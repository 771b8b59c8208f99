"""FewRel: {"tokens": [...], "h": [name, id, [[positions], ...]], "t": ...}."""

from typing import Any

from fastproto.data.examples import Example, Span
from fastproto.data.formats.relations.positions import is_whole
from fastproto.data.tokenizer import example_of_tokens

TEXT_KEYS = ["tokens"]


def fits(row: dict[str, Any]) -> bool:
    return isinstance(row.get("h"), list)


def example(row: dict[str, Any], label: str) -> Example:
    return example_of_tokens(row.get("tokens"), label, _span(row, "h"), _span(row, "t"))


def _span(row: dict[str, Any], key: str) -> Span | None:
    """An entity's first mention."""
    match row.get(key):
        case None:
            return None
        case [_, _, [[*positions], *_]] if positions and all(map(is_whole, positions)):
            return int(min(positions)), int(max(positions)) + 1
    raise ValueError(f'"{key}" must be [name, id, [[token positions], ...]], with whole numbers for positions')
