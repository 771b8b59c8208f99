"""From scikit-learn's `y` to an array of labels. Some messages have the words that its checks look for."""

import difflib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.classifier.inputs import holds_text, refuse_missing
from fastproto.data.labels import Spellings, case_twins, spelled_as

try:
    from sklearn.exceptions import DataConversionWarning
except ImportError:
    DataConversionWarning = UserWarning

_LONGEST_PADDED = 64  # characters


def label_array(labels: Sequence[Any]) -> np.ndarray:
    """NumPy pads every string to the longest, so if one is long they all stay objects."""
    has_long_text = len(labels) and isinstance(labels[0], str) and max(map(len, labels)) > _LONGEST_PADDED
    return np.array(labels, dtype=object if has_long_text else None)


def are_texts(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "UTO"


def labels_of(y: Any, count: int, known: Any = ()) -> np.ndarray:
    """Labels that equal one of the `known` ones, by the rule for files, are spelled as it is."""
    if y is None:
        raise ValueError("this classifier requires y to be passed, but the target y is None")
    if isinstance(y, list | tuple) and holds_text(y):
        # Left to itself, NumPy would turn NaN into "nan", and 1 into "1".
        y = label_array(y) if set(map(type, y)) == {str} else np.array(y, dtype=object)
    labels = np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"y must hold one label for each of the {count} rows of X, got shape {labels.shape}")
    if labels.ndim == 2:
        text = "A column-vector y was passed when a 1d array was expected. It is read as one"
        warnings.warn(text, DataConversionWarning, stacklevel=3)
    labels = labels.ravel()
    if labels.dtype == object:
        refuse_missing("y", labels)
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError("Unknown label type: y must be all strings or all numbers")
    is_padded_far = labels.dtype.kind == "U" and labels.dtype.itemsize > 4 * _LONGEST_PADDED
    labels = label_array(labels.tolist()) if labels.dtype == object or is_padded_far else labels.copy()
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            raise ValueError(f"y[{np.isfinite(labels).argmin()}] is missing: it is NaN or infinity")
        if (labels % 1 != 0).any():
            raise ValueError("Unknown label type: y must hold labels, and these are continuous")
        if (np.abs(labels) >= 2**53).any():
            raise ValueError("y holds numbers too large to tell apart as floats; pass the labels as strings")
    return _spelled_as(known, labels) if count and isinstance(labels[0], str) else labels


def _spelled_as(known: Any, labels: np.ndarray) -> np.ndarray:
    texts = labels.tolist()
    if not len(known) and all(texts) and all(map(str.isascii, texts)) and texts == list(map(str.strip, texts)):
        return labels  # only accents and spaces can make two labels of one file the same
    distinct, first_rows, places = np.unique(labels, return_index=True, return_inverse=True)
    for label, row in zip(distinct.tolist(), first_rows, strict=True):
        if not label.strip():
            raise ValueError(f"y[{row}] is missing: it is empty")
    spellings = Spellings()
    kept = set(np.asarray(known).tolist())
    spellings.of(sorted(label for label in kept if isinstance(label, str)))
    spelled = spellings.of(distinct[first_rows.argsort()].tolist())
    return label_array([label if label in kept else spelled[label] for label in distinct.tolist()])[places]


def check_same_kind(name: str, labels: np.ndarray, earlier: np.ndarray) -> None:
    if len(labels) and len(earlier) and are_texts(labels) != are_texts(earlier):
        raise ValueError(f"{name} must hold labels like the earlier ones, such as {earlier[:1].tolist()[0]!r}")


def refuse_case_twins(labels: Iterable[Any], known: Iterable[Any], advice: str = "spell them alike") -> None:
    for label, twin in case_twins(known, labels).items():
        raise ValueError(
            f"the label {label[:60]!r} and the class {twin[:60]!r} differ only in case or typing; {advice}"
        )


def class_numbers(labels: Sequence[Any], known: Sequence[Any], may_be_unknown: bool = False) -> Tensor:
    """Each label's place among the `known` ones, by the rule for files. An unknown one, if it may be, gets −1."""
    number_of = {label: number for number, label in enumerate(known)}
    distinct = list(dict.fromkeys(labels))
    spelled = dict(zip(distinct, spelled_as(known, distinct), strict=True))
    unknown = [label for label in spelled.values() if label not in number_of]
    refuse_case_twins(unknown, known)
    if unknown and not may_be_unknown:
        close = difflib.get_close_matches(str(unknown[0]), list(map(str, known)), n=1)
        raise ValueError(f"the classifier has no class {unknown[0]!r}" + "".join(f"; is it {x!r}?" for x in close))
    return torch.tensor([number_of.get(spelled[label], -1) for label in labels], dtype=torch.int64)
