"""Which columns of a table hold the text, the vector and the label."""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastproto.arguments import argument
from fastproto.data.formats.options import ColumnNames, ReadOptions
from fastproto.data.formats.tables.cells import is_list, is_missing, is_vector, preview
from fastproto.data.formats.tables.names import (
    BOOKKEEPING_NAMES,
    LABEL_NAMES,
    TEXT_NAMES,
    VECTOR_NAMES,
    is_one_of,
    listed,
    plain,
    words_of,
)
from fastproto.data.source import DataError, PathLike

_IDENTIFIER = re.compile(r"[!-~]*(?:[\d_/@\\]|\.\w)[!-~]*")  # one word, such as img7, a/b.jpg or an address
_FRACTION = re.compile(r"-?0\.\d*[1-9]\d*")
_WRITTEN_VECTOR = re.compile(r"[\[({]?\s*-?\d+\.[\d.e+-]*[,;\s]+-?\d")


class Columns(NamedTuple):
    texts: tuple[int, ...]  # they are joined in this order; vectors may have none beside them
    label: int | None  # None in a file of queries
    vector: int | None = None


def reads_like_text(values: Sequence[str]) -> bool:
    """Most values are words, and not numbers or identifiers. Short ones must vary, since labels are words too."""
    worded = [x for x in values if 2 * sum(map(str.isalpha, x)) > len(x) - x.count(" ")]
    worded = [x for x in worded if not _IDENTIFIER.fullmatch(x)]
    if 2 * len(worded) <= len(values):
        return False
    return 2 * len(set(values)) > len(values) or sum(map(len, values)) >= 15 * len(values)


def are_phrases(values: Sequence[str]) -> bool:
    return 2 * sum(" " in value or not value.isascii() for value in values) > len(values)


def find_column(path: PathLike, names: list[str], wanted: str, flag: str, remedy: str = "") -> int:
    """The position of the column with this name, or this number from 1."""
    found = [i for i, name in enumerate(names) if name == wanted.strip()]
    found = found or [i for i, name in enumerate(names) if plain(name) == plain(wanted)]
    if len(found) > 1:
        raise DataError(f"{path} has {len(found)} columns named {wanted!r}; give {flag} the number of one")
    if not found and wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        found = [int(wanted) - 1]
    if not found:
        raise DataError(f"{path} has no column {wanted!r} ({flag}); it has {listed(names)}{remedy}")
    return found[0]


def choose_columns(
    path: PathLike, names: list[str], sample: list[Sequence[Any]], options: ReadOptions, text: int | None = None
) -> Columns:
    """Takes the columns that the user named, and finds the others by their names or by `sample`, the first rows.

    `text` is the text's column, if the format tells it.
    """
    table = _Table(path, names, sample, options)
    vector = table.named("vector")
    named_texts = table.named_texts() if text is None else [text]
    text, further_texts = next(iter(named_texts), None), named_texts[1:]
    label = table.named("label") if options.labelled else None
    if label is not None and label in (text, *further_texts, vector):
        raise DataError(f"{path}: {names[label]!r} cannot be both the label and what is classified")
    if text in table.vectors and vector is None:
        text, vector = None, text
    is_guess = (text is None and vector is None) or (options.labelled and label is None)
    free = [i for i in table.in_use if i not in (text, *further_texts, label, vector)]

    if text is None:
        likely_labels = [label] if label is not None else table.with_usual_name(free, LABEL_NAMES)
        candidates = [i for i in free if likely_labels != [i] and i not in table.vectors]
        texts = table.likely_texts(candidates, must_be_phrases=bool(table.vectors))
        if vector is None and table.vectors and not texts:
            vector = table.only(table.with_usual_name(table.vectors, VECTOR_NAMES) or table.vectors, "vector")
        text = table.only(texts, "text") if vector is None else next(iter(texts), None)
    if text is not None and vector is None and options.text_column is None:
        table.refuse_vectors_beside(text)
    if options.labelled and label is None:
        label = table.only(table.likely_labels([i for i in free if i not in (text, vector)]), "label")

    columns = Columns(tuple(i for i in (text, *further_texts) if i is not None), label, vector)
    if is_guess and len(names) > 1:
        logging.getLogger("fastproto").info(f"{path}: {_described(names, columns)}")
    if options.on_columns is not None:
        options.on_columns(_names_to_remember(names, columns))
    return columns


def _described(names: list[str], columns: Columns) -> str:
    roles = {"text from column": columns.texts, "labels from": [columns.label], "vectors from": [columns.vector]}
    quoted = {role: [repr(names[i]) for i in chosen if i is not None] for role, chosen in roles.items()}
    return ", ".join(f"{role} {' and '.join(found)}" for role, found in quoted.items() if found)


def _names_to_remember(names: list[str], columns: Columns) -> ColumnNames:
    """A number or a name that occurs twice would not find the same column in another table."""

    def name(i: int | None) -> str | None:
        found = "" if i is None else names[i]
        return found if found and not found.isdecimal() and names.count(found) == 1 else None

    texts = tuple(names[i] for i in columns.texts) if all(map(name, columns.texts)) else ()
    return ColumnNames(texts if len(texts) > 1 else next(iter(texts), None), name(columns.label), name(columns.vector))


def with_remembered_columns(path: PathLike, names: list[str], options: ReadOptions) -> ReadOptions:
    """Names the remembered columns that this table has, where the user has named none."""
    present = set(map(plain, names))
    remembered = options.remembered
    label, vector = (x if x and plain(x) in present else None for x in (remembered.label, remembered.vector))
    if options.text_column is None and options.vector_column is None:
        is_caption_alone = remembered.vector is not None and vector is None
        texts = [] if is_caption_alone else [name for name in remembered.texts if plain(name) in present]
        if vector is None and 0 < len(texts) < len(remembered.texts) and len(names) > 1:
            raise DataError(
                f"{path} has only {listed(texts)} of the columns {listed(remembered.texts)}, from which the examples' "
                f"texts were joined; name those to read with {options.argument('text_column')}"
            )
        options = replace(options, text_column=texts or None, vector_column=vector)
    return replace(options, label_column=label) if options.label_column is None else options


class _Table:
    """The evidence about each column. Columns are given by their positions."""

    def __init__(self, path: PathLike, names: list[str], sample: list[Sequence[Any]], options: ReadOptions) -> None:
        self.path = path
        self.names = names
        self.options = options
        self.row_count = len(sample)
        positions = range(len(names))
        self.cells = [[row[i] for row in sample if i < len(row) and not is_missing(row[i])] for i in positions]
        self.values = [list(filter(None, map(preview, cells))) for cells in self.cells]
        self.in_use = [i for i in positions if self.values[i] or is_one_of(names[i], TEXT_NAMES + LABEL_NAMES)]
        self.vectors = list(filter(self._holds_vectors, positions))

    def _holds_vectors(self, i: int) -> bool:
        """Lists of whole numbers may be token ids or several labels, so they need a name."""
        if is_one_of(self.names[i], VECTOR_NAMES[:2]) and any(map(is_list, self.cells[i])):
            return True  # and a bad one among them is then named
        vectors = list(filter(is_vector, self.cells[i]))
        if 2 * len(vectors) <= len(self.cells[i]) or is_one_of(self.names[i], LABEL_NAMES):
            return False
        has_fractions = any(isinstance(x, float | np.floating) for vector in vectors for x in vector)
        return has_fractions or bool(self.with_usual_name([i], VECTOR_NAMES))

    def named(self, role: str) -> int | None:
        """The column that the user gave for the label or the vector."""
        wanted = getattr(self.options, f"{role}_column")
        return None if wanted is None else self._found(role, str(wanted), is_alone=True)

    def named_texts(self) -> list[int]:
        wanted = self.options.text_columns
        found = [self._found("text", name, is_alone=len(wanted) == 1) for name in wanted]
        for i in found if len(found) > 1 else []:
            if found.count(i) > 1:
                raise DataError(f"{self.path}: {self.options.argument('text_column')} names {self.names[i]!r} twice")
            if i in self.vectors:
                raise DataError(f"{self.path}: {self.names[i]!r} holds vectors, which cannot be joined to a text")
        return found

    def _found(self, role: str, wanted: str, is_alone: bool) -> int:
        """The column with this name, or this number from 1. It `is_alone` if no other has the same role."""
        option = f"{role}_column"
        is_shared = option in self.options.shared
        flag = argument(option) if is_shared else self.options.argument(option)
        remedy = (
            f". It applies to every file, unless {argument(self.options.shared[option])} is given" if is_shared else ""
        )
        if role == "text" and "," in wanted:
            remedy += ". Give each of several columns on its own"
        found = find_column(self.path, self.names, wanted, flag, remedy)
        if is_shared and wanted.isdecimal() and self._contradicts(role, found, is_alone):
            raise DataError(f"{self.path}: column {wanted} ({flag}) does not seem to hold its {role}{remedy}")
        return found

    def _contradicts(self, role: str, column: int, is_alone: bool) -> bool:
        """Whether a number that was given for several files was plainly meant for another."""
        if not is_alone:  # a part of a text may be short, and have any name but these
            return is_one_of(self.names[column], LABEL_NAMES + BOOKKEEPING_NAMES)
        usual = {"text": TEXT_NAMES, "label": LABEL_NAMES, "vector": VECTOR_NAMES}[role]
        named = [i for i, name in enumerate(self.names) if is_one_of(name, usual)]
        if named:
            return column not in named
        if role == "text":
            return not are_phrases(self.values[column]) and any(map(are_phrases, self.values))
        return role == "label" and self.likely_texts(self.in_use, must_be_phrases=True) == [column]

    def with_usual_name(self, candidates: list[int], usual: list[str]) -> list[int]:
        """The columns with the first usual name, or else with any, or else with such a word in their name."""
        named = [i for i in candidates if is_one_of(self.names[i], usual)]
        most_usual = [i for i in named if plain(self.names[i]) == usual[0]]
        containing = [i for i in candidates if set(words_of(self.names[i])) & set(usual)]
        return most_usual or named or containing

    def refuse_vectors_beside(self, text: int) -> None:
        """Either could be what is to be classified. Vectors that are written out as strings count too."""
        reads_texts = self.options.argument("text_column", self.names[text])
        if self.vectors:
            likeliest = (self.with_usual_name(self.vectors, VECTOR_NAMES) or self.vectors)[0]
            reads_vectors = self.options.argument("vector_column", self.names[likeliest])
            raise DataError(f"{self.path} has both texts and vectors; choose with {reads_texts} or {reads_vectors}")
        for i in self.with_usual_name(self.in_use, VECTOR_NAMES):
            if self.values[i] and all(map(_WRITTEN_VECTOR.match, self.values[i])):
                raise DataError(
                    f"{self.path} has both texts and vectors, and those of {self.names[i]!r} are strings; choose the "
                    f"texts with {reads_texts}, or save the vectors as lists of numbers, in JSON lines or Parquet"
                )

    def likely_texts(self, candidates: list[int], must_be_phrases: bool) -> list[int]:
        """By name; or else, of the columns that read like text, those with over half as many letters as the fullest."""
        exact = [i for i in candidates if is_one_of(self.names[i], TEXT_NAMES)]
        worded = [i for i in candidates if reads_like_text(self.values[i]) and not self._is_bookkeeping(i)]
        worded = [i for i in worded if are_phrases(self.values[i]) or not must_be_phrases]
        letters = {i: sum(c.isalpha() for value in self.values[i] for c in value) for i in worded}
        fullest = [i for i in worded if 2 * letters[i] > max(letters.values())]
        return self.with_usual_name(exact or worded, TEXT_NAMES) or fullest

    def likely_labels(self, candidates: list[int]) -> list[int]:
        """Every column that could be the label: by its name; or else the only one left; or else by its repeats."""
        named = [i for i in candidates if any(is_one_of(word, LABEL_NAMES) for word in words_of(self.names[i]))]
        if named := [i for i in named if self._could_be_named_label(i)]:
            return named + [i for i in candidates if plain(self.names[i]) == "sentiment" and self.values[i]]
        if named := self.with_usual_name(candidates, LABEL_NAMES):
            return named  # whose cells are then refused, each with its cause
        if candidates[:1] == [0] and self._is_catalogues_key(0):
            return [0]
        candidates = [i for i in candidates if not self._is_bookkeeping(i) and not any(map(is_list, self.cells[i]))]
        if len(candidates) == 1:
            return candidates
        repeating = [i for i in candidates if 1 < len(set(self.values[i])) < len(self.values[i])]
        most = self.row_count * 0.75
        return repeating if any(len(set(self.values[i])) <= most < len(self.values[i]) for i in repeating) else []

    def _could_be_named_label(self, i: int) -> bool:
        """A column such as `label_score` or `pos_tags` has a label's word in its name, and holds something else."""
        if is_one_of(self.names[i], LABEL_NAMES[:1]):
            return True
        if not self.values[i] or any(map(is_list, self.cells[i])):
            return False
        return is_one_of(self.names[i], LABEL_NAMES) or not any(map(_FRACTION.fullmatch, self.values[i]))

    def _is_catalogues_key(self, i: int) -> bool:
        """A catalogue lists its entries class by class, after the code of each."""
        runs = [value for value, _ in itertools.groupby(self.values[i])]
        return "code" in words_of(self.names[i]) and len(runs) == len(set(runs))

    def _is_bookkeeping(self, i: int) -> bool:
        """A column such as `team_id`, whose values repeat, may be the label all the same."""
        name = self.names[i]
        values = self.values[i]
        is_unique = len(values) == len(set(values)) > 1
        is_index = not name or name.startswith(("Unnamed:", "__index")) or name.lower().endswith(("_id", " id"))
        return is_one_of(name, BOOKKEEPING_NAMES) or (is_index and is_unique and not are_phrases(values))

    def only(self, found: list[int], role: str) -> int:
        if len(found) == 1:
            return found[0]
        if len(self.names) == 1 and role == "label":
            raise no_labels(self.path, self.options)
        names = [self.names[i] for i in found] if found and role == "label" else self.names
        raise DataError(
            f"{self.path}: cannot tell which column holds the {role}, of {listed(names)}; name it with "
            f"{self.options.argument(f'{role}_column')}"
        )


def no_labels(path: PathLike, options: ReadOptions) -> DataError:
    return DataError(
        f"{path} has one column, and so no labels; if something else than a comma, semicolon, tab or | parts its "
        f"cells, give it as {options.argument('separator')}"
    )
