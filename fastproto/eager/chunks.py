"""Cuts a call into chunks of bounded size, and puts their results together.

A chunk is a block of the leading dimensions and of some named axes. As in the C++ scheduler, a gradient that lacks an
axis is a sum over it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.reference.dtypes import wide_dtype

# The size of a chunk's largest tensor. A CPU wants it in the cache, and a GPU wants few launches.
NUMBERS_ON_CPU = 1 << 19
NUMBERS_ELSEWHERE = 1 << 24

Tensors = Sequence[Any]  # each is a tensor or None
Axis = str | int  # a name, or a leading dimension counted from the last of them, which is −1
Chunk = dict[Axis, slice]  # an axis that it does not name is whole


def numbers_at_once(x: Tensor) -> int:
    return NUMBERS_ON_CPU if x.is_cpu else NUMBERS_ELSEWHERE


class _Cuts(NamedTuple):
    sizes: dict[Axis, int]
    steps: dict[Axis, int]  # of the axes that are cut

    def chunks(self) -> list[Chunk]:
        runs = [[slice(i, i + step) for i in range(0, self.sizes[axis], step)] for axis, step in self.steps.items()]
        return [dict(zip(self.steps, run, strict=True)) for run in itertools.product(*runs)]


@dataclass(frozen=True, eq=False)
class Chunks:
    """How one computation may be cut.

    Args:
        inputs: the trailing dimensions of each input, as in "N K D".
        outputs: those of each output.
        cut: the named axes that may be cut. Every output has them.
        numbers: the size of the largest tensor that one element of the batch makes, from the sizes as keywords.
        room: how many times the usual size a chunk may have on a CPU. Matrix products need more than the cache holds.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    cut: str
    numbers: Callable[..., int]
    room: int = 1

    def forward(self, compute: Callable[..., Any], inputs: Tensors, outputs: Tensors) -> None:
        """Fills the outputs with `compute(*inputs)`, which gives a tensor, or a tuple with one for each output."""

        def fill(*operands: Any) -> None:
            results = compute(*operands[: len(inputs)])
            results = (results,) if isinstance(results, Tensor) else results
            for output, result in zip(operands[len(inputs) :], results, strict=True):
                output.copy_(result)

        self.fill(fill, inputs, outputs)

    def fill(self, compute: Callable[..., Any], inputs: Tensors, outputs: Tensors) -> None:
        """As `forward`, where `compute(*inputs, *outputs)` writes the outputs itself."""
        for chunk in self._cuts(inputs, outputs).chunks():
            compute(*_parts(inputs, self.inputs, chunk), *_parts(outputs, self.outputs, chunk))

    def backward(
        self, compute: Callable[..., Tensors], inputs: Tensors, grads: Tensors, needs: Sequence[bool]
    ) -> list[Tensor]:
        """The gradients of the inputs marked in `needs`.

        `compute(needs, *inputs, *grads)` gives a new tensor or None for each input, from the first on. A gradient may
        have leading dimensions that its input lacks.
        """
        cuts = self._cuts(inputs, grads)
        wanted = [position for position, need in enumerate(needs) if need]
        if not cuts.steps:
            gradients = compute(needs, *inputs, *grads)
            return [_like(gradients[position], inputs[position]) for position in wanted]

        is_sum = {i: not cuts.steps.keys() <= _varying_axes(inputs[i], self.inputs[i]).keys() for i in wanted}
        totals = {i: _new_total(inputs[i], is_sum[i]) for i in wanted}
        for chunk in cuts.chunks():
            gradients = compute(needs, *_parts(inputs, self.inputs, chunk), *_parts(grads, self.outputs, chunk))
            for position, total in totals.items():
                part = _part(total, self.inputs[position], chunk)
                (part.add_ if is_sum[position] else part.copy_)(_summed(gradients[position], part))
        return [total.to(inputs[position].dtype) for position, total in totals.items()]

    def _cuts(self, inputs: Tensors, outputs: Tensors) -> _Cuts:
        shapes = tuple([x if x is None else x.shape for x in (*inputs, *outputs)])
        first = inputs[0]
        return _plan(self, shapes, numbers_at_once(first) * (self.room if first.is_cpu else 1))


@functools.lru_cache(maxsize=1024)
def _plan(op: Chunks, shapes: tuple[torch.Size | None, ...], limit: int) -> _Cuts:
    named: dict[str, int] = {}
    leading: dict[int, int] = {}
    for shape, dims in zip(shapes, (*op.inputs, *op.outputs), strict=True):
        if shape is not None:
            names = dims.split()
            named |= zip(names, shape[-len(names) :], strict=True)
            for dim, size in enumerate(reversed(shape[: -len(names)]), 1):
                leading[-dim] = max(size, leading.get(-dim, 1))

    block = _block_within(op, named, limit)
    steps: dict[Axis, int] = {}
    elements = max(1, limit // max(1, op.numbers(**block)))
    for dim, size in leading.items():  # innermost first
        if elements < size:
            steps[dim] = elements
        elements = max(1, elements // size)
    steps = dict(reversed(steps.items())) | {axis: step for axis, step in block.items() if step < named[axis]}
    return _Cuts(dict([*named.items(), *leading.items()]), steps)


def _block_within(op: Chunks, sizes: dict[str, int], limit: int) -> dict[str, int]:
    """Halves the axis that saves most, until one element of the batch fits or halving hardly helps."""
    while (numbers := op.numbers(**sizes)) > limit:
        longest_first = sorted(op.cut.split(), key=sizes.__getitem__, reverse=True)
        halved = [sizes | {axis: math.ceil(sizes[axis] / 2)} for axis in longest_first]
        best = min(halved, key=lambda block: round(op.numbers(**block) / numbers, 1), default=sizes)
        if op.numbers(**best) > 0.9 * numbers:
            break
        sizes = best
    return sizes


def _varying_axes(x: Tensor, dims: str) -> dict[Axis, int]:
    """The dimension of `x` for each axis along which it is not broadcast."""
    names = dims.split()
    leading = x.dim() - len(names)
    axes = [*range(-leading, 0), *names]
    return {axis: dim for dim, (axis, size) in enumerate(zip(axes, x.shape, strict=True)) if size > 1}


def _part(x: Tensor, dims: str, chunk: Chunk) -> Tensor:
    whole = slice(None)
    index = [whole] * x.dim()
    for axis, dim in _varying_axes(x, dims).items():
        index[dim] = chunk.get(axis, whole)
    return x[tuple(index)]


def _parts(tensors: Tensors, dims: Sequence[str], chunk: Chunk) -> Tensors:
    if not chunk:
        return tensors
    return [x if x is None else _part(x, own, chunk) for x, own in zip(tensors, dims, strict=True)]


def _new_total(x: Tensor, is_sum: bool) -> Tensor:
    return x.new_zeros(x.shape, dtype=wide_dtype(x.dtype)) if is_sum else x.new_empty(x.shape)


def _summed(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient in the shape of `x`, which may also have more dimensions of size 1."""
    if gradient.shape == x.shape:
        return gradient
    return gradient[(None,) * (x.dim() - gradient.dim())].sum_to_size(x.shape)


def _like(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient as an op returns it: in the shape and dtype of `x`, and with the strides of a new tensor."""
    gradient = _summed(gradient, x)
    if gradient.dtype == x.dtype and gradient.is_contiguous() and not gradient.storage_offset():
        return gradient
    return x.new_empty(x.shape).copy_(gradient)
