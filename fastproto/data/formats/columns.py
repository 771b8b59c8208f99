"""Which column of a table holds the text, and which the label."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from fastproto.arguments import argument
from fastproto.data.formats.options import LABEL_NAMES, TEXT_NAMES, ReadOptions, is_one_of, listed, plain
from fastproto.data.text import DataError, PathLike


class Columns(NamedTuple):
    text: int
    label: int | None  # None in a file of queries


def choose_columns(path: PathLike, names: list[str], sample: list[list[str]], options: ReadOptions) -> Columns:
    """Takes the columns that the user named, and guesses the others from `sample`, the table's first rows."""
    text = _named(path, names, options.text_column, "text_column")
    label = _named(path, names, options.label_column, "label_column") if options.labelled else None
    if text is not None and text == label:
        raise DataError(f"{path}: {argument('text_column')} and {argument('label_column')} are both {names[text]!r}")
    is_guess = text is None or (options.labelled and label is None)

    values = [[cells[i] for cells in sample if i < len(cells) and cells[i]] for i in range(len(names))]
    free = [i for i, name in enumerate(names) if (values[i] or options.is_column_name(name)) and i not in (text, label)]
    likely_labels = [label] if label is not None else _with_usual_name(names, free, LABEL_NAMES, ["code"])

    if text is None:
        candidates = [i for i in free if likely_labels != [i]] or free
        likely_texts = _with_usual_name(names, candidates, TEXT_NAMES) or _with_most_letters(values, candidates)
        text = _only(path, names, likely_texts, "text")
    if options.labelled:
        others = [i for i in free if i != text and plain(names[i]) != "split"]
        repeating = [i for i in others if 1 < len(set(values[i])) <= len(sample) * 0.75 < len(values[i])]
        likely_labels = [i for i in likely_labels if i != text] or (others if len(others) == 1 else repeating)
        label = _only(path, names, likely_labels, "label")
        if options.header and not options.is_column_name(names[label]) and names[label] in values[label]:
            raise DataError(
                f"{path}: the first row looks like data, not names of columns; if so, pass {argument('header', False)}"
            )
    if is_guess and len(names) > 1:
        chosen = f"text from column {names[text]!r}" + ("" if label is None else f", labels from {names[label]!r}")
        logging.getLogger("fastproto").info(f"{path}: {chosen}")
    return Columns(text, label)


def _named(path: PathLike, names: list[str], wanted: str | None, option: str) -> int | None:
    """The column that the user gave by name, or by its number from 1."""
    if wanted is None:
        return None
    found = [i for i, name in enumerate(names) if name == wanted.strip()]
    found = found or [i for i, name in enumerate(names) if plain(name) == plain(wanted)]
    if len(found) > 1:
        raise DataError(f"{path} has {len(found)} columns named {wanted!r}; give {argument(option)} the number of one")
    if found:
        return found[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    raise DataError(f"{path} has no column {wanted!r} ({argument(option)}); it has {listed(names)}")


def _with_usual_name(names: list[str], candidates: list[int], usual: list[str], hints: Sequence[str] = ()) -> list[int]:
    """The columns with the first usual name, or else with any, or else with such a word or a hint in their name."""
    named = [i for i in candidates if is_one_of(names[i], usual)]
    most_usual = [i for i in named if plain(names[i]) == usual[0]]
    containing = [i for i in candidates if set(re.findall(r"\w+", plain(names[i]))) & {*usual, *hints}]
    return most_usual or named or containing


def _with_most_letters(values: list[list[str]], candidates: list[int]) -> list[int]:
    """The columns with more than half as many letters as the one that has most."""
    letters = {i: sum(c.isalpha() for value in values[i] for c in value[:200]) for i in candidates}
    return [i for i in candidates if 2 * letters[i] > max(letters.values())]


def _only(path: PathLike, names: list[str], found: list[int], role: str) -> int:
    if len(found) == 1:
        return found[0]
    if len(names) == 1 and role == "label":
        hint = "is the separator a comma, semicolon, tab or |?"
    else:
        hint = f"name it with {argument(f'{role}_column')}"
    raise DataError(f"{path}: cannot tell which column holds the {role}, of {listed(names)}; {hint}")
