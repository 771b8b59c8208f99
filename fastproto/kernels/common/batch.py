"""Brings an op's arguments into the one form that the kernels read.

A kernel sees a flat batch of dense elements, and writes one result or gradient for each. This file hides the rest:
it collapses the leading dimensions, copies unusual strides, cuts a batch that is too large for one launch, and sums
the gradient of an input that was broadcast.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.devices import chunk_size

# The arguments that every kernel takes from `Batch.layout`. Triton must not compile anew for their values.
LAYOUT = ("middle", "inner", "varies")

MOST_DIMENSIONS = 3  # that the leading dimensions may collapse to
MOST_ELEMENTS = 1 << 22  # of the batch in one launch, since AMD counts a grid's threads in 32 bits
MOST_NUMBERS = 1 << 31  # of one input in one launch, which keeps the programs within a grid
WORKSPACE_ON_CPU = 1 << 21  # numbers; see `workspace`

Tensors = Sequence[Tensor | None]


def workspace(device: torch.device) -> int:
    """How many numbers a backward pass may hold in gradients that are still to be summed."""
    return chunk_size(WORKSPACE_ON_CPU, device)


class Batch(NamedTuple):
    """The leading dimensions of a call, collapsed to (outer, middle, inner).

    In `layout`, `varies` has three bits for each input, which say along which of the three it is not broadcast.
    `indexing.element_of` reads them.
    """

    shape: tuple[int, ...]
    size: int
    layout: tuple[int, int, int]  # middle, inner, varies
    forward_limit: int  # the most elements that one forward launch takes; 0 if there are too many dimensions
    backward_limit: int


def new_gradient(batch: Batch, x: Tensor, rank: int, pieces: int = 1) -> Tensor:
    """Room for the gradient of `x`, in float32 or wider, for each element of the batch and each piece of a sum."""
    leading = batch.shape if pieces == 1 else (*batch.shape, pieces)
    return x.new_empty(*leading, *x.shape[-rank:], dtype=accumulator(x.dtype))  # PyTorch parses a tuple more slowly


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@dataclass(frozen=True, eq=False)
class Launchers:
    """One op's launchers, and the calls through which the back end reaches them.

    Args:
        ranks: for each input, how many of its dimensions are not leading ones.
        launch_forward: takes the batch, the inputs, the outputs to fill, and the op's scalars.
        launch_backward: takes the batch, which inputs need a gradient, the inputs, the outputs' gradients, and the
            scalars. It returns a gradient or None for each input, as `new_gradient` shapes them.
        saves: whether forward also takes `save`, and then returns something that backward takes as `saved`.
        summed: the inputs whose gradients the launcher sums over the batch, unless they have leading dimensions.
    """

    ranks: tuple[int, ...]
    launch_forward: Callable[..., Any]
    launch_backward: Callable[..., Tensors]
    saves: bool = False
    summed: tuple[int, ...] = ()

    def forward(self, inputs: Tensors, outputs: Sequence[Tensor], scalars: Sequence[float], save: bool = False) -> Any:
        """Fills the outputs. With `save`, it may return something that spares backward a launch."""
        batch, dense = self._prepare(inputs)
        if batch.size <= batch.forward_limit:
            if self.saves:
                return self.launch_forward(batch, *dense, *outputs, *scalars, save)
            return self.launch_forward(batch, *dense, *outputs, *scalars)
        for chunk in _chunks(batch, batch.forward_limit):
            self.forward(self._chunk_of(inputs, chunk), [chunk.of_result(x) for x in outputs], scalars)
        return None

    def backward(
        self, inputs: Tensors, grads: Sequence[Tensor], scalars: Sequence[float], needs: Sequence[bool], saved: Any
    ) -> list[Tensor]:
        """The gradients of the inputs marked in `needs`."""
        gradients = self.wide_gradients(inputs, grads, scalars, needs, saved)
        return [
            gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)
            for x, gradient in zip(inputs, gradients, strict=True)
            if x is not None and gradient is not None
        ]

    def wide_gradients(
        self, inputs: Tensors, grads: Sequence[Tensor], scalars: Sequence[float], needs: Sequence[bool], saved: Any
    ) -> list[Tensor | None]:
        """A gradient in the input's shape, or None, for each input. Sums are not yet rounded to half precision."""
        batch, dense = self._prepare(inputs)
        if batch.size > batch.backward_limit:
            return self._gradients_in_chunks(batch, inputs, grads, scalars, needs)
        grads = [grad.contiguous() for grad in grads]
        if self.saves:
            if saved is None:
                saved = self.launch_forward(batch, *dense, *map(torch.empty_like, grads), *scalars, True)
            gradients = self.launch_backward(batch, needs, *dense, *grads, *scalars, saved)
        else:
            gradients = self.launch_backward(batch, needs, *dense, *grads, *scalars)
        return [
            _summed(gradient, x, rank, batch) if need and gradient is not None and x is not None else None
            for gradient, x, rank, need in zip(gradients, inputs, self.ranks, needs, strict=False)
        ]

    def _gradients_in_chunks(
        self, batch: Batch, inputs: Tensors, grads: Sequence[Tensor], scalars: Sequence[float], needs: Sequence[bool]
    ) -> list[Tensor | None]:
        totals = [
            x.new_zeros(x.shape, dtype=accumulator(x.dtype)) if need and x is not None else None
            for x, need in zip(inputs, needs, strict=False)
        ]
        for chunk in _chunks(batch, batch.backward_limit):
            chunk_grads = [chunk.of_result(grad) for grad in grads]
            gradients = self.wide_gradients(self._chunk_of(inputs, chunk), chunk_grads, scalars, needs, None)
            for total, gradient in zip(self._chunk_of(totals, chunk), gradients, strict=True):
                if total is not None and gradient is not None:
                    total.add_(gradient)
        return totals

    def _chunk_of(self, inputs: Tensors, chunk: "_Chunk") -> Tensors:
        return [x if x is None else chunk.of_input(x, rank) for x, rank in zip(inputs, self.ranks, strict=True)]

    def _prepare(self, inputs: Tensors) -> tuple[Batch, Tensors]:
        """The batch, and the inputs with dense elements. This is on the path of every call."""
        shapes = tuple([x if x is None else x.shape for x in inputs])
        dense = inputs
        dense_shapes = shapes
        for position, x in enumerate(inputs):
            if x is not None and not x.is_contiguous():
                dense = [*dense[:position], dense_elements(x, self.ranks[position]), *dense[position + 1 :]]
                dense_shapes = tuple([x if x is None else x.shape for x in dense])
        return _describe(self, shapes, dense_shapes, inputs[0].device), dense  # type: ignore[union-attr]


def dense_elements(x: Tensor, rank: int) -> Tensor:
    """A contiguous tensor that broadcasts to `x`. A leading dimension that `expand` made is not copied."""
    for dim, stride in enumerate(x.stride()[:-rank]):
        if stride == 0:
            x = x.narrow(dim, 0, 1)
    return x.contiguous()


def _summed(gradient: Tensor, x: Tensor, rank: int, batch: Batch) -> Tensor:
    """Adds up the pieces of a gradient, and the elements over which `x` was broadcast."""
    if gradient.dim() > len(batch.shape) + rank:
        gradient = gradient.sum(-rank - 1)
    return gradient if gradient.shape == x.shape else gradient.sum_to_size(x.shape)


@functools.lru_cache(maxsize=4096)
def _describe(
    op: Launchers,
    shapes: tuple[torch.Size | None, ...],
    dense_shapes: tuple[torch.Size | None, ...],
    device: torch.device,
) -> Batch:
    """Cached, since at 5-way this arithmetic takes longer than the kernel."""
    given = {position: shape for position, shape in enumerate(shapes) if shape is not None}
    leading = {position: shape[: -op.ranks[position]] for position, shape in given.items()}
    numbers = {position: shape[-op.ranks[position] :].numel() for position, shape in given.items()}
    rank = max(map(len, leading.values()))
    shape = tuple(max(sizes[dim] for sizes in leading.values() if len(sizes) >= -dim) for dim in range(-rank, 0))
    size = math.prod(shape)

    stored = [() if sizes is None else sizes[:-own] for sizes, own in zip(dense_shapes, op.ranks, strict=True)]
    dimensions = _collapsed(shape, stored)
    if len(dimensions) > MOST_DIMENSIONS:
        return Batch(shape, size, (1, 1, 0), 0, 0)
    inner, middle, _ = dimensions = [*dimensions, *[_Dimension(1, ())] * (MOST_DIMENSIONS - len(dimensions))]
    varies = sum(
        1 << MOST_DIMENSIONS * position + bit
        for bit, dimension in enumerate(dimensions)
        for position in dimension.inputs
    )

    forward_limit = max(1, min(MOST_ELEMENTS, MOST_NUMBERS // max(numbers.values())))
    all_summed = not any(leading.get(position) for position in op.summed)
    repeated = sum(
        numbers[position]
        for position in given
        if leading[position].numel() < size and not (all_summed and position in op.summed)
    )
    backward_limit = max(1, min(forward_limit, workspace(device) // repeated)) if repeated else forward_limit
    return Batch(shape, size, (middle.size, inner.size, varies), forward_limit, backward_limit)


class _Dimension(NamedTuple):
    size: int
    inputs: tuple[int, ...]  # the positions of those that vary along it


def _collapsed(shape: tuple[int, ...], leading: Sequence[tuple[int, ...]]) -> list[_Dimension]:
    """Innermost first. Neighbours merge where the same inputs vary along both."""
    dimensions: list[_Dimension] = []
    for dim in range(-1, -len(shape) - 1, -1):
        inputs = tuple(position for position, sizes in enumerate(leading) if len(sizes) >= -dim and sizes[dim] > 1)
        if dimensions and dimensions[-1].inputs == inputs:
            dimensions[-1] = _Dimension(dimensions[-1].size * shape[dim], inputs)
        elif shape[dim] > 1:
            dimensions.append(_Dimension(shape[dim], inputs))
    return dimensions


class _Chunk(NamedTuple):
    """A run of the batch's outermost dimension that is longer than 1. Such a run of a dense tensor is dense."""

    dim: int
    later_dims: int  # how many leading dimensions follow it
    start: int
    length: int

    def of_result(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, self.start, self.length)

    def of_input(self, x: Tensor, rank: int) -> Tensor:
        dim = x.dim() - rank - self.later_dims - 1
        return x if dim < 0 or x.shape[dim] == 1 else x.narrow(dim, self.start, self.length)


def _chunks(batch: Batch, limit: int) -> Iterator[_Chunk]:
    dim = next(dim for dim, size in enumerate(batch.shape) if size > 1)
    size = batch.shape[dim]
    step = max(1, limit // (batch.size // size))
    if step > 8:
        step -= step % 8  # every chunk then starts on the same 16-byte alignment, and runs the same binary
    for start in range(0, size, step):
        yield _Chunk(dim, len(batch.shape) - dim - 1, start, min(step, size - start))
