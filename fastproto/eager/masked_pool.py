"""The maximum and the mean over the kept tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastproto.eager.chunks import Chunks
from fastproto.eager.common import Passes, as_column, as_keys, first_maxima, in_chunks, kept_or_lowest, kept_or_zero
from fastproto.reference.dtypes import widened


def _maxima(x: Tensor, mask: Tensor | None) -> Tensor:
    keep = as_column(mask)
    return kept_or_zero(kept_or_lowest(x, keep).amax(-2), None if keep is None else keep.any(-2))


def _means(x: Tensor, mask: Tensor | None) -> Tensor:
    keep = as_column(mask)
    return kept_or_zero(widened(x), keep).sum(-2) / _count(x, keep)


def _count(x: Tensor, keep: Tensor | None) -> Tensor | int:
    return x.shape[-2] if keep is None else keep.sum(-2).clamp_(min=1)


def _gradient(x: Tensor, mask: Tensor | None, of_maxima: Tensor | None, of_means: Tensor | None) -> tuple[Tensor]:
    keep = as_column(mask)
    some_grad = of_means if of_maxima is None else of_maxima
    assert some_grad is not None
    shape = (*some_grad.shape[:-1], *x.shape[-2:])
    if of_means is None:
        gradient = widened(some_grad).new_zeros(shape)
    else:
        shares = (widened(of_means) / _count(x, keep)).unsqueeze(-2).expand(shape)
        gradient = shares.clone(memory_format=torch.contiguous_format) if keep is None else kept_or_zero(shares, keep)
    if of_maxima is not None:
        _, winners = first_maxima(kept_or_lowest(as_keys(x), keep))
        grad = kept_or_zero(widened(of_maxima), None if keep is None else keep.any(-2)).unsqueeze(-2)
        gradient.scatter_add_(-2, winners.expand(grad.shape), grad)
    return (gradient,)


_ONE = Chunks(("T D", "T"), ("D",), "D", lambda T, D: T * D)
_TWO = Chunks(_ONE.inputs, ("D", "D"), "D", _ONE.numbers)


def _forward_of_both(args: Sequence[Tensor], outputs: Sequence[Tensor], save: bool) -> None:
    _TWO.forward(lambda *chunk: (_maxima(*chunk), _means(*chunk)), args, outputs[0].chunk(2, -1))


def _backward_of_both(args: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool], _: None) -> list[Tensor]:
    return _TWO.backward(lambda _, *chunk: _gradient(*chunk), args, grads[0].chunk(2, -1), needs)


MAX = in_chunks(_ONE, _maxima, lambda _, x, mask, grad: _gradient(x, mask, grad, None))
AVG = in_chunks(_ONE, _means, lambda _, x, mask, grad: _gradient(x, mask, None, grad))
BOTH = Passes(_forward_of_both, _backward_of_both)
