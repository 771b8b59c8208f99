"""Rows of numbers that are gathered and converted only when they are asked for."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMBERS_AT_ONCE = 1 << 20
_LONGEST_ROW = 1e18  # the squared distances of longer ones can overflow float32
UNUSABLE = f"holds NaN or infinity, or its length is over {_LONGEST_ROW:g}"
_MOST_BYTES_COPIED = 1 << 28


class LazyRows:
    """Stands for a tensor (M, ...) that may be too large to make. Indexing it gives a new tensor of those rows."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = torch.Size(shape)
        self.dtype = torch.float32
        self.device = torch.device("cpu")

    def _read(self, rows: Tensor) -> Tensor:
        """A new tensor of the rows (R), on the CPU and of any dtype."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Tensor | slice) -> Tensor:
        rows = torch.arange(*index.indices(len(self))) if isinstance(index, slice) else index.cpu()
        return self._read(rows.flatten()).to(self.device, self.dtype).view(*rows.shape, *self.shape[1:])

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
        """The same rows, which will be given on this device and in this dtype."""
        moved = copy.copy(self)
        moved.device = device or self.device
        moved.dtype = dtype or self.dtype
        return moved

    def tensor_if_cheap(self) -> "Tensor | LazyRows":
        """All rows as one tensor, unless that would take a large copy."""
        return self[:] if self.shape.numel() * self.dtype.itemsize <= _MOST_BYTES_COPIED else self


class ArrayRows(LazyRows):
    """Rows of the user's arrays, which are neither copied nor changed.

    Args:
        arrays: on the CPU, with rows of one size.
        places: the chosen rows, counted through all the arrays. None chooses all.
    """

    def __init__(self, arrays: Sequence[Tensor], places: Tensor | None = None) -> None:
        self.arrays = list(arrays)
        self.places = places
        super().__init__((sum(map(len, arrays)) if places is None else len(places), *arrays[0].shape[1:]))

    def _read(self, rows: Tensor) -> Tensor:
        rows = rows if self.places is None else self.places[rows]
        if len(self.arrays) == 1:
            return self.arrays[0].index_select(0, rows)
        found = torch.empty(len(rows), *self.arrays[0].shape[1:], dtype=self.dtype)
        for array in self.arrays:
            is_here = (rows >= 0) & (rows < len(array))
            found[is_here] = array.index_select(0, rows[is_here]).to(self.dtype)
            rows = rows - len(array)
        return found

    def tensor_if_cheap(self) -> Tensor | LazyRows:
        """The user's own tensor, whatever its size, if it is what these rows stand for."""
        whole = self.arrays[0]
        is_all = len(self.arrays) == 1 and self.places is None and whole.shape == self.shape
        if is_all and whole.is_contiguous() and (whole.dtype, whole.device) == (self.dtype, self.device):
            return whole
        return super().tensor_if_cheap()

    def as_stored(self, row: int) -> Tensor:
        """A view of one row, in its array's dtype."""
        place = row if self.places is None else int(self.places[row])
        for array in self.arrays:
            if place < len(array):
                return array[place]
            place -= len(array)
        raise IndexError(row)

    def select(self, rows: Tensor) -> "ArrayRows":
        return ArrayRows(self.arrays, rows if self.places is None else self.places[rows])

    def followed_by(self, other: "ArrayRows") -> "ArrayRows":
        if self.places is None and other.places is None:
            return ArrayRows([*self.arrays, *other.arrays])
        first, second = (torch.arange(len(x)) if x.places is None else x.places for x in (self, other))
        return ArrayRows([*self.arrays, *other.arrays], torch.cat([first, second + sum(map(len, self.arrays))]))

    def flattened(self) -> "ArrayRows":
        """With each row as one vector."""
        flat = copy.copy(self)
        flat.shape = torch.Size([len(self), self.shape[1:].numel()])
        return flat


def feature_rows(features: Any, name: str) -> ArrayRows:
    """They share the memory of `features`, if PyTorch can read that."""
    expected = f"{name} must be real numbers of shape (rows, features), or (rows, T, D) for maps"
    if not isinstance(features, Tensor):
        try:
            array = np.asarray(features.toarray() if hasattr(features, "toarray") else features)
        except ValueError:
            raise ValueError(f"{expected}, but the rows differ in length") from None
        if array.dtype.kind not in "fiub":
            raise ValueError(f"{expected}, got {array.dtype} {array.shape}")
        features = _as_tensor(array)
    if features.dim() < 2 or not features.numel() or features.is_complex():
        raise ValueError(f"{expected}, got {str(features.dtype).removeprefix('torch.')} {tuple(features.shape)}")
    features = features.detach().cpu().to_dense()
    is_indexable = features.dtype not in (torch.uint16, torch.uint32, torch.uint64)
    return ArrayRows([features if is_indexable else features.float()])


def _as_tensor(array: np.ndarray) -> Tensor:
    with warnings.catch_warnings(), np.errstate(over="ignore"):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to it
        try:
            return torch.from_numpy(array)
        except (TypeError, ValueError):  # negative strides, the other byte order, or long doubles
            return torch.from_numpy(np.array(array, dtype=np.float32, order="C"))


def blocks_of(rows: Tensor | LazyRows) -> Iterator[Tensor]:
    """All rows in order, a few megabytes at a time."""
    size = max(1, _NUMBERS_AT_ONCE // max(1, math.prod(rows.shape[1:])))
    return (rows[start : start + size] for start in range(0, len(rows), size))


def first_unusable(rows: Tensor | LazyRows) -> int | None:
    """The first row of which `UNUSABLE` is true."""
    start = 0
    for block in blocks_of(rows):
        is_usable = torch.linalg.vector_norm(block.flatten(1), dim=1) <= _LONGEST_ROW
        if not is_usable.all():
            return start + int(is_usable.byte().argmin())
        start += len(block)
    return None
