"""Checks features and labels that come as arrays, and makes `EmbeddedRows` of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fastproto.data.examples import EmbeddedRows, Examples, Labels, labels_of
from fastproto.data.formats.tables.cells import as_string, is_missing
from fastproto.data.lazy_rows import UNUSABLE, feature_rows, first_unusable


def holds_arrays(data: Any) -> bool:
    """Whether it is a pair (features, labels), a `TensorDataset`, or a `Subset` of one."""
    if isinstance(data, Subset):
        return isinstance(data.dataset, TensorDataset | Subset) and holds_arrays(data.dataset)
    if isinstance(data, tuple | list):
        return len(data) == 2 and (hasattr(data[0], "__array__") or isinstance(data[0], list))
    return isinstance(data, TensorDataset)


def rows_of_arrays(data: Any, name: str) -> EmbeddedRows:
    """`data` is what `holds_arrays` accepts, and `name` is its argument's."""
    if isinstance(data, Subset):
        return rows_of_arrays(data.dataset, name).select(np.asarray(data.indices, dtype=np.int64))
    arrays = data.tensors if isinstance(data, TensorDataset) else data
    if len(arrays) != 2:
        raise ValueError(f"{name} must hold two tensors, the features and the labels; it has {len(arrays)}")
    features = feature_rows(arrays[0], f"the features of {name}")
    labels = _checked_labels(arrays[1], len(features), name)
    return _finite(EmbeddedRows(features, labels), name)


def stacked(examples: Examples, name: str = "examples") -> EmbeddedRows:
    """Any sequence of `Embedded`, as one array."""
    if isinstance(examples, EmbeddedRows):
        return examples
    vectors = [example.vector for example in examples]
    shapes = sorted({x.shape if hasattr(x, "shape") else np.shape(x) for x in vectors})
    if len(shapes) > 1:
        raise differing_shapes(shapes[0], shapes[-1])
    is_of_tensors = all(isinstance(x, Tensor) for x in vectors)
    features = feature_rows(torch.stack(vectors) if is_of_tensors else np.array(vectors), f"the vectors of {name}")
    texts = [example.text for example in examples]
    labels = Labels.of(labels_of(examples))
    return _finite(EmbeddedRows(features, labels, np.array(texts, dtype=object) if any(texts) else None), name)


def joined(*sets: Examples) -> Examples:
    """The examples of all the sets. Arrays are not copied."""
    filled = [examples for examples in sets if len(examples)]
    if not filled or not all(isinstance(examples, EmbeddedRows) for examples in filled):
        return [example for examples in filled for example in examples]
    whole, *others = map(stacked, filled)
    for other in others:
        if other.features.shape[1:] != whole.features.shape[1:]:
            raise differing_shapes(whole.features.shape[1:], other.features.shape[1:])
        whole = whole.followed_by(other)
    return whole


def differing_shapes(one: tuple[int, ...], other: tuple[int, ...]) -> ValueError:
    if len(one) == len(other) == 1:
        return ValueError(f"the vectors differ in their numbers of features: some have {one[0]}, and some {other[0]}")
    return ValueError(f"the examples differ in shape: some are {tuple(one)}, and some {tuple(other)}")


def _checked_labels(given: Any, count: int, name: str) -> Labels:
    if isinstance(given, Tensor):
        given = (given.detach().double() if given.is_floating_point() else given).cpu()
    elif isinstance(given, list | tuple) and given and not hasattr(given[0], "__array__"):
        given = np.array(given, dtype=object)  # so that a None among strings stays one
    array = np.asarray(given)
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(f"the labels of {name} must have one entry for each of {count:,} rows, got {array.shape}")
    labels = Labels.of(array.ravel())
    names = []
    for number, label in enumerate(labels.names):
        is_fraction = isinstance(label, float) and not label.is_integer()
        if is_missing(label) or is_fraction:
            problem = "is missing" if is_missing(label) else f"is {label}, where a class's name or number was expected"
            raise ValueError(f"the label of row {(labels.numbers == number).argmax()} of {name} {problem}")
        whole = int(label) if isinstance(label, float) else label
        names.append(as_string(label, "label") if isinstance(label, bytes) else whole)
    return labels.renamed(names)


def _finite(rows: EmbeddedRows, name: str) -> EmbeddedRows:
    (array,) = rows.features.arrays
    row = first_unusable(array if array.dtype == torch.float32 else rows.features)
    if row is not None:
        raise ValueError(f"row {row} of {name} {UNUSABLE}")
    return rows
