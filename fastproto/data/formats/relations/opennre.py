"""OpenNRE: {"token": [...] or "text": "...", "h": {"pos": [start, end]}, "t": ...}, with exclusive ends.

The positions count tokens in a row with "token", and characters in a row with "text".
"""

import itertools
from dataclasses import replace
from typing import Any

from fastproto.data.examples import Example, Span
from fastproto.data.formats.relations.positions import as_list, is_whole
from fastproto.data.formats.tables.cells import as_string, is_list
from fastproto.data.tokenizer import example_of_tokens

TEXT_KEYS = ["token", "tokens", "text"]


def fits(row: dict[str, Any]) -> bool:
    return isinstance(row.get("h"), dict) and "pos" in row["h"]


def example(row: dict[str, Any], label: str) -> Example:
    head = _span(row, "h")
    tail = _span(row, "t")
    tokens = row.get("token", row.get("tokens"))
    if is_list(tokens) or "text" not in row:
        return example_of_tokens(as_list(tokens), label, head, tail)
    text = as_string(row["text"], "text")
    _check_characters(text, head, row, "h")
    _check_characters(text, tail, row, "t")
    words: list[str] = []
    words_before = {0: 0}
    for start, end in itertools.pairwise(sorted({0, *head, *tail, len(text)})):
        words += text[start:end].split()
        words_before[end] = len(words)
    head, tail = ((words_before[start], words_before[end]) for start, end in (head, tail))
    return replace(example_of_tokens(words, label, head, tail), original=text)


def _span(row: dict[str, Any], key: str) -> Span:
    entity = row.get(key)
    match as_list(entity.get("pos")) if isinstance(entity, dict) else None:
        case [start, end] if is_whole(start) and is_whole(end):
            return int(start), int(end)
    raise ValueError(f'"{key}" must be an object whose "pos" is [start, end]')


def _check_characters(text: str, span: Span, row: dict[str, Any], key: str) -> None:
    """Positions that count tokens or bytes would silently mark other words. They show by cutting through one."""
    start, end = span
    if not 0 <= start < end <= len(text):
        raise ValueError(f'the "pos" of "{key}" is empty or lies outside the {len(text)} characters')
    name = row[key].get("name")
    cuts_a_word = any(0 < i < len(text) and text[i - 1 : i + 1].isalnum() for i in span)
    if cuts_a_word and isinstance(name, str) and name.lower() != text[start:end].lower():
        raise ValueError(
            f'the "pos" of "{key}" marks {text[start:end][:40]!r}, not {name[:40]!r}; it counts characters'
        )
