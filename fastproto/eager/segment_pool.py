"""The mean, sum or maximum of each class's rows, by scattering them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.eager.chunks import Chunks
from fastproto.eager.common import Passes, as_keys, kept_or_zero
from fastproto.eager.groups import first_maxima_by_group, flat_groups, sums_by_group
from fastproto.reference.dtypes import widened

_INPUTS = ("S D", "S", "N")
_COPYING = Chunks(_INPUTS, ("N D",), "D", lambda S, D, N: (S + N) * D, room=8)
_IN_PLACE = Chunks(
    _INPUTS, ("N D",), "D", lambda S, D, N: S + (S // 64 + N) * D, room=8
)  # only the pieces' sums are made


class _Rows:
    """The rows of a chunk, with the batch flattened. `pooled` is the result or its gradient."""

    def __init__(self, x: Tensor, labels: Tensor, pooled: Tensor) -> None:
        self.batch = pooled.shape[:-2]
        N = pooled.shape[-2]
        self.x = x
        self.groups = flat_groups(labels, self.batch, N)
        self.count = self.batch.numel() * (N + 1)

    def values(self) -> Tensor:
        x = widened(self.x)
        return x.expand(*self.batch, -1, -1).flatten(0, -2) if self.batch else x

    def sizes(self) -> Tensor:
        """Of the groups, and at least 1, (count, 1)."""
        ones = torch.ones_like(self.groups, dtype=torch.int32)
        return ones.new_zeros(self.count).scatter_add_(0, self.groups, ones).clamp_(min=1).unsqueeze(-1)

    def winners(self) -> Tensor:
        return first_maxima_by_group(as_keys(self.values()), self.groups, self.count)


def _fill(x: Tensor, labels: Tensor, slots: Tensor, out: Tensor, reduce: str) -> None:
    rows = _Rows(x, labels, out)
    if reduce == "max":
        winners = rows.winners()
        pooled = kept_or_zero(rows.values().gather(0, winners.clamp(min=0)), winners >= 0)
    else:
        pooled = sums_by_group(rows.values(), rows.groups, rows.count)
    if reduce == "mean":
        pooled.div_(rows.sizes())
    out.copy_(pooled.view(*rows.batch, -1, out.shape[-1])[..., 1:, :])


def _gradient(_: Any, x: Tensor, labels: Tensor, slots: Tensor, grad: Tensor, reduce: str) -> tuple[Tensor]:
    rows = _Rows(x, labels, grad)
    of_groups = torch.nn.functional.pad(widened(grad), (0, 0, 1, 0)).flatten(0, -2)
    if reduce == "max":
        winners = rows.winners()
        gradient = of_groups.new_zeros(len(rows.groups), x.shape[-1])
        gradient.scatter_add_(0, winners.clamp(min=0), kept_or_zero(of_groups, winners >= 0))
    else:
        gradient = (of_groups / rows.sizes() if reduce == "mean" else of_groups).index_select(0, rows.groups)
    return (gradient.view(*rows.batch, *x.shape[-2:]),)


def _chunks(x: Tensor, pooled: Tensor, reduce: str) -> Chunks:
    is_read_in_place = x.dtype.itemsize > 2 and x.is_contiguous() and x.shape[:-2] == pooled.shape[:-2]
    return _IN_PLACE if is_read_in_place and reduce != "max" else _COPYING


def _forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> None:
    *inputs, reduce = args
    _chunks(inputs[0], outputs[0], reduce).fill(functools.partial(_fill, reduce=reduce), inputs, outputs)


def _backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: None) -> list[Tensor]:
    *inputs, reduce = args
    return _chunks(inputs[0], grads[0], reduce).backward(
        functools.partial(_gradient, reduce=reduce), inputs, grads, needs
    )


PASSES = Passes(_forward, _backward)
