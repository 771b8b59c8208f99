"""A batch is a tensor, or a tuple or dict of tensors that share their leading dimensions. A field may be None.

The inputs of a whole data set may also be `LazyRows`, of which `select_rows` gives a tensor.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastproto.data.lazy_rows import LazyRows

Batch = Any


def map_tensors(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    """A batch of the same kind, with `function` applied to each tensor."""
    if isinstance(batch, Tensor | LazyRows):
        return function(batch)  # type: ignore[arg-type]
    if isinstance(batch, Mapping):
        return {name: x if x is None else function(x) for name, x in batch.items()}
    fields = [x if x is None else function(x) for x in batch]
    return type(batch)(*fields) if hasattr(batch, "_fields") else tuple(fields)


def tensors_of(batch: Batch) -> list[Tensor]:
    if isinstance(batch, Tensor | LazyRows):
        return [batch]  # type: ignore[list-item]
    return [x for x in (batch.values() if isinstance(batch, Mapping) else batch) if x is not None]


def first_tensor(batch: Batch) -> Tensor:
    return tensors_of(batch)[0]


def with_tensors(batch: Batch, tensors: Iterable[Tensor]) -> Batch:
    """A batch of the same kind, made of other tensors."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), batch)


def split_batch(batch: Batch, size: int, dim: int = 0) -> list[Batch]:
    """`Tensor.split` along one of the leading dimensions, counted from the left."""
    chunks = zip(*(x.split(size, dim) for x in tensors_of(batch)), strict=True)
    return [with_tensors(batch, chunk) for chunk in chunks]


def can_join(first: Batch, second: Batch) -> bool:
    """Whether two batches (..., T) have the same fields, which differ in their leading dimensions alone."""

    def shapes_of_a_row(batch: Batch) -> list[Any]:
        leading = first_tensor(batch).shape[:-1]
        return [x.shape[len(leading) :] if x.shape[: len(leading)] == leading else None for x in tensors_of(batch)]

    shapes = shapes_of_a_row(first)
    return all(shape is not None for shape in shapes) and shapes == shapes_of_a_row(second)


def map_joined(function: Callable[[Batch], Batch], first: Batch, second: Batch) -> tuple[Batch, Batch]:
    """`function` of each of two batches, in one call on the rows of both."""
    shapes = [first_tensor(batch).shape[:-1] for batch in (first, second)]
    counts = [math.prod(shape) for shape in shapes]

    def rows_of(x: Tensor, side: int) -> Tensor:
        return x.reshape(counts[side], *x.shape[len(shapes[side]) :])

    def shaped(rows: Tensor, side: int) -> Tensor:
        return rows.view((*shapes[side], *rows.shape[1:]))

    fields = zip(tensors_of(first), tensors_of(second), strict=True)
    results = function(with_tensors(first, [torch.cat([rows_of(a, 0), rows_of(b, 1)]) for a, b in fields]))
    halves = [x.split(counts) for x in tensors_of(results)]
    of_first, of_second = ([shaped(both[side], side) for both in halves] for side in (0, 1))
    return with_tensors(results, of_first), with_tensors(results, of_second)


def gather_rows(x: Tensor | LazyRows, index: Tensor) -> Tensor:
    """x[index], several times faster."""
    if isinstance(x, LazyRows):
        return x[index]
    return x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:])


def select_rows(batch: Batch, index: Tensor | slice) -> Batch:
    """Indexes the first dimension. An (N, K) tensor of row numbers gives a support set."""
    return map_tensors(lambda x: x[index] if isinstance(index, slice) else gather_rows(x, index), batch)
