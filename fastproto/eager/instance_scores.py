"""Σ_d tanh(q_d s_d), for a block of queries and shots at a time."""

from collections.abc import Sequence

from torch import Tensor

from fastproto.eager.chunks import Chunks
from fastproto.eager.common import in_chunks
from fastproto.reference.dtypes import widened


def _pairs(query: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
    """Both as (..., Q, N, K, D), with sizes of 1."""
    return widened(query)[..., None, None, :], widened(support).unsqueeze(-4)


def _scores(query: Tensor, support: Tensor) -> Tensor:
    query, support = _pairs(query, support)
    return (query * support).tanh_().sum(-1)


def _gradients(needs: Sequence[bool], query: Tensor, support: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
    query, support = _pairs(query, support)
    grad = grad.unsqueeze(-1)
    squares = (query * support).tanh_().square_()
    slopes = grad.addcmul(squares, grad, value=-1)
    return (slopes * support).sum((-3, -2)) if needs[0] else None, slopes.mul_(query).sum(-4) if needs[1] else None


PASSES = in_chunks(Chunks(("Q D", "N K D"), ("Q N K",), "Q N K", lambda Q, N, K, D: Q * N * K * D), _scores, _gradients)
