"""Finds the rows of each class."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastproto.data.examples import Labels
from fastproto.data.limits import check_classes


class Grouping(NamedTuple):
    """The classes are in the order of their first rows."""

    labels: list[Any]
    rows: np.ndarray  # all row numbers, with those of a class together and ascending
    starts: np.ndarray  # of each class in `rows`
    sizes: np.ndarray


def grouped(labels: Sequence[Hashable] | Tensor | np.ndarray) -> Grouping:
    """An array or a tensor takes no Python object for each row."""
    if isinstance(labels, Tensor):
        labels = (labels.double() if labels.is_floating_point() else labels).numpy(force=True)
    if isinstance(labels, np.ndarray) and labels.ndim != 1:
        raise ValueError(f"labels must have one dimension, with a label for each row; got shape {labels.shape}")
    if isinstance(labels, np.ndarray) and labels.dtype != object:
        rows, starts, sizes = _runs_of(labels)
        return Grouping(labels[rows[starts]].tolist(), rows, starts, sizes)
    names, numbers = Labels.of(labels if isinstance(labels, np.ndarray) else list(labels))
    return Grouping(names, *_runs_of(numbers))


def _runs_of(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows in the order of their keys, and the start and the size of each run of equal keys."""
    if keys.dtype.kind in "iu" and len(keys) and int(keys.max()) - int(keys.min()) < 1 << 16:
        keys = keys.astype(np.uint16)  # they stay distinct, and NumPy sorts such keys in linear time
    rows = keys.argsort(kind="stable")
    in_order = keys[rows]
    is_first = np.ones(len(keys), bool)
    is_first[1:] = in_order[1:] != in_order[:-1]
    starts = np.flatnonzero(is_first)
    check_classes(len(starts))
    sizes = np.diff(starts, append=len(keys))
    by_first_row = rows[starts].argsort()
    return rows, starts[by_first_row], sizes[by_first_row]
