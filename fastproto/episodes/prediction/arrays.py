"""From scikit-learn's `X` and `y` to examples and labels."""

from typing import Any

import numpy as np
import torch

from fastproto.data import Embedded, Example, example_of


def examples_of(X: Any) -> list[Any]:
    """X is texts, vectors, or examples as they are."""
    if isinstance(X, str | bytes):
        raise TypeError("X must be a list of texts, not one string")
    is_list = isinstance(X, list | tuple) and len(X) > 0
    if is_list and all(isinstance(x, Example | Embedded) for x in X):
        return list(X)
    if isinstance(X, torch.Tensor):
        X = X.detach().cpu().float()
    elif hasattr(X, "toarray"):  # a sparse matrix
        X = X.toarray()
    # As objects, texts are not padded to the longest, and a None or a number among them stays what it is.
    array = np.array(X, dtype=object) if is_list and isinstance(X[0], str) else np.asarray(X)
    is_one_column = array.shape[1:] in ((), (1,))
    if array.dtype.kind in "OUT" and is_one_column and any(isinstance(x, str) for x in array.flat):
        return _texts(array)
    return _vectors(array)


def _texts(array: np.ndarray) -> list[Example]:
    for i, text in enumerate(array.flat):
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"X[{i}] must be a text with something in it, got {text!r}")
    return [example_of(text) for text in array.flat]


def _vectors(array: np.ndarray) -> list[Embedded]:
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "fiubO":
        raise ValueError(f"X must be texts, or real numbers of shape (rows, features); got {array.dtype} {array.shape}")
    array = array.astype(np.float32)
    finite = np.isfinite(array).all(1)
    if not finite.all():
        raise ValueError(f"X[{finite.argmin()}] holds NaN or infinity")
    return list(map(Embedded, array))


def labels_of(y: Any, count: int) -> np.ndarray:
    labels = np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"y must hold one label for each of the {count} rows of X, got shape {labels.shape}")
    if labels.dtype.kind == "f" and (labels % 1 != 0).any():
        raise ValueError("y must hold labels, and these are continuous or NaN")
    if labels.dtype == object:
        if len({isinstance(label, str) for label in labels.flat}) > 1 or any(label is None for label in labels.flat):
            raise ValueError("y must be all strings or all numbers, with none missing")
        labels = np.array(labels.tolist())
    return labels.flatten()
