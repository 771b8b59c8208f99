"""From scikit-learn's `X` and `y` to examples and labels. Some messages have the words that its checks look for."""

import warnings
from typing import Any

import numpy as np
import torch

from fastproto.data import Embedded, Example, example_of
from fastproto.data.formats import frames
from fastproto.data.formats.tables.cells import is_missing
from fastproto.data.labels import Spellings
from fastproto.data.reading import as_queries

try:
    from sklearn.exceptions import DataConversionWarning
except ImportError:
    DataConversionWarning = UserWarning


def examples_of(X: Any, may_be_empty: bool = False) -> list[Any]:
    """X is texts, vectors, or examples as they are. If a text `may_be_empty`, it gives None."""
    if isinstance(X, str | bytes):
        raise TypeError("X must be a list of texts, not one string")
    if frames.is_dataset(X):
        return _checked_texts(list(as_queries(X)), may_be_empty)
    is_list = isinstance(X, list | tuple)
    if is_list and X and all(issubclass(kind, Example | Embedded) for kind in set(map(type, X))):
        return list(X)
    if isinstance(X, torch.Tensor):
        X = X.detach().cpu().float()
    elif hasattr(X, "toarray"):  # a sparse matrix
        X = X.toarray()
    if is_list:
        _refuse_missing("X", X)
    # As objects, texts are not padded to the longest, and a None or a number among them stays what it is.
    array = np.array(X, dtype=object) if is_list and _holds_text(X) else np.asarray(X)
    is_one_column = array.shape[1:] in ((), (1,))
    if array.dtype.kind in "OUT" and is_one_column and any(isinstance(x, str) for x in array.flat):
        return _checked_texts([_text(i, text) for i, text in enumerate(array.flat)], may_be_empty)
    return _vectors(array)


def has_no_rows(X: Any) -> bool:
    return (X.shape[:1] == (0,)) if hasattr(X, "shape") else (isinstance(X, list | tuple) and not X)


def _holds_text(rows: Any) -> bool:
    cells = (row[0] if isinstance(row, list | tuple) and len(row) == 1 else row for row in rows)
    return any(isinstance(cell, str) for cell in cells)


def _refuse_missing(name: str, values: Any) -> None:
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
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "fiubO":
        raise ValueError(
            f"X must be texts, or real numbers of shape (rows, features); got {array.dtype} {array.shape}. "
            "Reshape your data if it is one row, or one feature"
        )
    if array.dtype == object:
        array = _as_numbers(array)
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    finite = np.isfinite(array).all(1)
    if not finite.all():
        raise ValueError(f"X[{finite.argmin()}] holds NaN, infinity or a missing value")
    return list(map(Embedded, array))


def _stacked(column: np.ndarray) -> np.ndarray:
    """A DataFrame's column with a vector in each cell."""
    _refuse_missing("X", column)
    for i, vector in enumerate(column):
        if np.shape(vector) != np.shape(column[0]):
            raise ValueError(f"X[{i}] has the shape {np.shape(vector)}, where the first has {np.shape(column[0])}")
    return np.stack(list(column))


def _as_numbers(array: np.ndarray) -> np.ndarray:
    try:
        return np.where(np.vectorize(is_missing)(array), np.nan, array).astype(np.float64)
    except ValueError:
        raise ValueError(f"X has {array.shape[1]} columns, and some hold text; pass the texts' column alone") from None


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


def labels_of(y: Any, count: int, known: Any = ()) -> np.ndarray:
    """Labels that equal one of the `known` ones, by the rule for files, are spelled as it is."""
    if y is None:
        raise ValueError("this classifier requires y to be passed, but the target y is None")
    if isinstance(y, list | tuple) and set(map(type, y)) != {str} and _holds_text(y):
        y = np.array(y, dtype=object)  # NumPy would turn NaN into "nan", and 1 into "1"
    labels = np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"y must hold one label for each of the {count} rows of X, got shape {labels.shape}")
    if labels.ndim == 2:
        text = "A column-vector y was passed when a 1d array was expected. It is read as one"
        warnings.warn(text, DataConversionWarning, stacklevel=3)
    labels = labels.flatten()
    if labels.dtype == object:
        _refuse_missing("y", labels)
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError("Unknown label type: y must be all strings or all numbers")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            raise ValueError(f"y[{np.isfinite(labels).argmin()}] is missing: it is NaN or infinity")
        if (labels % 1 != 0).any():
            raise ValueError("Unknown label type: y must hold labels, and these are continuous")
    return _spelled_as(known, labels) if labels.dtype.kind in "UT" else labels


def _spelled_as(known: Any, labels: np.ndarray) -> np.ndarray:
    if not len(known) and all(label and label.isascii() and label == label.strip() for label in labels.tolist()):
        return labels  # only accents and spaces can make two labels of one file the same
    distinct, first_rows, places = np.unique(labels, return_index=True, return_inverse=True)
    for label, row in zip(distinct.tolist(), first_rows, strict=True):
        if not label.strip():
            raise ValueError(f"y[{row}] is missing: it is empty")
    spellings = Spellings()
    kept = set(np.asarray(known).tolist())
    spellings.of(sorted(label for label in kept if isinstance(label, str)))
    spelled = spellings.of(distinct[first_rows.argsort()].tolist())
    return np.array([label if label in kept else spelled[label] for label in distinct.tolist()])[places]
