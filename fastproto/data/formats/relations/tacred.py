"""TACRED: {"token": [...], "subj_start": 0, "subj_end": 1, "obj_start": 4, "obj_end": 4}, with inclusive ends."""

from typing import Any

from fastproto.data.examples import Example, Span
from fastproto.data.formats.relations.positions import as_list, is_whole
from fastproto.data.tokenizer import example_of_tokens

TEXT_KEYS = ["token", "tokens"]


def fits(row: dict[str, Any]) -> bool:
    return "subj_start" in row


def example(row: dict[str, Any], label: str) -> Example:
    tokens = as_list(row.get("token", row.get("tokens")))
    return example_of_tokens(tokens, label, _span(row, "subj"), _span(row, "obj"))


def _span(row: dict[str, Any], entity: str) -> Span:
    keys = f"{entity}_start", f"{entity}_end"
    for key in keys:
        if not is_whole(row.get(key)):
            raise ValueError(f'"{key}" must be the position of a token')
    return int(row[keys[0]]), int(row[keys[1]]) + 1
