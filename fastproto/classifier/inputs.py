"""From scikit-learn's `X` to examples. Some messages have the words that its checks look for."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from fastproto.data import Embedded, Example, example_of
from fastproto.data.examples import ImageFile
from fastproto.data.formats import frames
from fastproto.data.formats.options import NO_COLUMNS, ColumnNames, ReadOptions
from fastproto.data.formats.tables.cells import is_missing
from fastproto.data.formats.tables.names import BOOKKEEPING_NAMES, LABEL_NAMES, TEXT_NAMES, is_one_of
from fastproto.data.lazy_rows import UNUSABLE, first_unusable
from fastproto.data.reading import as_queries, read_with


class ReadExamples(list[Any]):
    """Examples as X, with what a classifier should remember of their files.

    Attributes:
        rows: each one's number from 1, among the `rows_read`, of which some may have been left out.
    """

    def __init__(self, examples: Iterable[Any], columns: ColumnNames = NO_COLUMNS) -> None:
        super().__init__(examples)
        self.columns = columns
        self.rows_read = len(self)
        self.rows = np.arange(1, len(self) + 1)

    def replaced(self, examples: Iterable[Any], places: Sequence[int] | None = None) -> "ReadExamples":
        """Other examples, which stand for those at these places, or for all."""
        result = ReadExamples(examples, self.columns)
        result.rows_read = self.rows_read
        result.rows = self.rows if places is None else self.rows[list(places)]
        return result


def read_table(table: Any) -> ReadExamples:
    """The labelled examples of a DataFrame or a data set."""
    told: list[ColumnNames] = []
    examples = read_with(ReadOptions(on_columns=told.append), table)
    return ReadExamples(examples, *told[:1])


def as_read(X: Any, remembered: ColumnNames = NO_COLUMNS) -> ReadExamples:
    """`examples_of`, with their rows and the name of their column."""
    if isinstance(X, ReadExamples):
        return X
    X = chosen_column(X, remembered)
    examples = examples_of(X, remembered=remembered)
    names = list(getattr(X, "columns", [getattr(X, "name", None)]))
    is_one_named_column = len(names) == 1 and isinstance(names[0], str) and isinstance(examples[0], Example)
    return ReadExamples(examples, ColumnNames(text=names[0]) if is_one_named_column else NO_COLUMNS)


def chosen_column(X: Any, remembered: ColumnNames) -> Any:
    """Of a DataFrame, the remembered column, or a named index that holds the texts. Anything else is left as it is."""
    if not frames.is_table(X) or frames.is_dataset(X) or _has_parts_of_text(X, remembered):
        return X
    columns = list(X.columns)
    levels = [name for name in getattr(getattr(X, "index", None), "names", []) if name not in (None, *columns)]
    name = remembered.vector or remembered.text
    if name is not None and name in columns:
        return X[[name]]
    if name in levels:
        return X.index.to_frame(index=False)[[name]]
    if levels and not columns:
        return X.index.to_frame(index=False)[levels]
    for level in levels:
        if is_one_of(str(level), TEXT_NAMES) and holds_text(X.index.get_level_values(level)[:1]):
            if len(columns) == 1 and is_one_of(str(columns[0]), LABEL_NAMES + BOOKKEEPING_NAMES):
                return X.index.to_frame(index=False)[[level]]
            raise ValueError(
                f"X has texts in its index {level!r}, and further columns; pass X.index for those texts, or "
                "X.reset_index(drop=True) for the columns"
            )
    return X


def _has_parts_of_text(X: Any, remembered: ColumnNames) -> bool:
    """Whether the classifier joins its text from several columns, and X is a DataFrame with some of them."""
    is_joined = len(remembered.texts) > 1 and remembered.vector is None
    return is_joined and frames.is_table(X) and not set(remembered.texts).isdisjoint(X.columns)


def examples_of(X: Any, may_be_empty: bool = False, remembered: ColumnNames = NO_COLUMNS) -> list[Any]:
    """X is texts, vectors, feature maps, or examples as they are. If a text `may_be_empty`, it gives None."""
    if isinstance(X, str | bytes):
        raise TypeError("X must be a list of texts, not one string")
    if frames.is_dataset(X) or _has_parts_of_text(X, remembered):
        return _checked_texts(list(as_queries(X, remembered)), may_be_empty)
    is_list = isinstance(X, list | tuple)
    if is_list and X and _are_examples(X, may_be_empty):
        return list(X)
    if isinstance(X, torch.Tensor):
        X = X.detach().cpu().float()
    elif hasattr(X, "toarray"):  # a sparse matrix
        X = X.toarray()
    if is_list:
        refuse_missing("X", X)
    # As objects, texts are not padded to the longest, and a None or a number among them stays what it is.
    array = np.array(X, dtype=object) if is_list and holds_text(X) else np.asarray(X)
    is_one_column = array.shape[1:] in ((), (1,))
    if array.dtype.kind in "OUT" and is_one_column and any(isinstance(x, str) for x in array.flat):
        return _checked_texts([_text(i, text) for i, text in enumerate(array.flat)], may_be_empty)
    return _vectors(array)


def _are_examples(X: Sequence[Any], may_be_empty: bool) -> bool:
    """Among the examples that a file gives, None stands for an empty text."""
    kinds = set(map(type, X)) - ({type(None)} if may_be_empty else set())
    return bool(kinds) and all(issubclass(kind, Example | Embedded | ImageFile) for kind in kinds)


def has_no_rows(X: Any) -> bool:
    return (X.shape[:1] == (0,)) if hasattr(X, "shape") else (isinstance(X, list | tuple) and not X)


def holds_text(rows: Any) -> bool:
    cells = (row[0] if isinstance(row, list | tuple) and len(row) == 1 else row for row in rows)
    return any(isinstance(cell, str) for cell in cells)


def refuse_missing(name: str, values: Any) -> None:
    for i, value in enumerate(values):
        if not isinstance(value, torch.Tensor) and is_missing(value):
            raise ValueError(f"{name}[{i}] is missing: it is {'NaN' if isinstance(value, float) else value}")


def _text(position: int, text: Any) -> Example | None:
    if not isinstance(text, str):
        problem = "is missing" if is_missing(text) else "must be a text"
        raise ValueError(f"X[{position}] {problem}, got {text!r}")
    try:
        return example_of(text) if text.strip() else None
    except ValueError as error:
        raise ValueError(f"X[{position}]: {error}") from None


def _checked_texts(examples: list[Any], may_be_empty: bool) -> list[Any]:
    for i, example in enumerate(examples):
        if example is None and not may_be_empty:
            raise ValueError(f"X[{i}] must be a text with something in it")
    return examples


def _vectors(array: np.ndarray) -> list[Embedded]:
    if array.dtype == object and array.shape[1:] in ((), (1,)) and array.size and np.ndim(array.flat[0]) == 1:
        array = _stacked(array.ravel())
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported: X must be real numbers")
    if array.ndim == 2 and array.shape[1] == 0:
        raise ValueError(f"X has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required.")
    if array.ndim < 2 or array.size == 0 or array.dtype.kind not in "fiubO":
        raise ValueError(
            f"X must be texts, or real numbers of shape (rows, features); got {array.dtype} {array.shape}. "
            "Reshape your data if it is one row, or one feature"
        )
    if array.dtype == object:
        array = _as_numbers(array)
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    if (row := first_unusable(torch.from_numpy(array))) is not None:
        finite = np.isfinite(array).reshape(len(array), -1).all(1)
        if not finite.all():
            raise ValueError(f"X[{finite.argmin()}] holds NaN, infinity or a missing value")
        raise ValueError(f"X[{row}] {UNUSABLE}")
    return list(map(Embedded, array))


def _stacked(column: np.ndarray) -> np.ndarray:
    """A DataFrame's column with a vector in each cell."""
    refuse_missing("X", column)
    for i, vector in enumerate(column):
        if np.shape(vector) != np.shape(column[0]):
            raise ValueError(f"X[{i}] has the shape {np.shape(vector)}, where the first has {np.shape(column[0])}")
    return np.stack(list(column))


def _as_numbers(array: np.ndarray) -> np.ndarray:
    try:
        return np.where(np.vectorize(is_missing)(array), np.nan, array).astype(np.float64)
    except ValueError:
        raise ValueError(
            f"X has {array.shape[1]} columns, and some hold text; pass the texts' column alone, or join several with "
            "fastproto.data.read_examples(X, text_column=[...])"
        ) from None


def column_names_of(X: Any) -> np.ndarray | None:
    """A DataFrame's, if they are strings."""
    names = list(getattr(X, "columns", []))
    return np.array(names, dtype=object) if names and all(isinstance(name, str) for name in names) else None


def check_column_names(X: Any, fitted: np.ndarray | None) -> None:
    """One column of texts may have any name, but features are known by their order."""
    names = column_names_of(X)
    if names is None or fitted is None or len(names) == len(fitted) == 1 or list(names) == list(fitted):
        return
    message = "The feature names should match those that were passed during fit.\n"
    differences = {
        "unseen at fit time": set(names) - set(fitted),
        "seen at fit time, yet now missing": set(fitted) - set(names),
    }
    for kind, found in differences.items():
        if found:
            message += f"Feature names {kind}:\n" + "".join(f"- {name}\n" for name in sorted(found)[:5])
    if not any(differences.values()):
        message += "Feature names must be in the same order as they were in fit.\n"
    raise ValueError(message)
