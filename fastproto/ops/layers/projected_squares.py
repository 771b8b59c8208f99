"""The squared length of each row's projection by each class's planes, which is nearly all of FRN's work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.backends import cpp
from fastproto.ops.core.op import Op, runs_cpp
from fastproto.ops.core.signature import Input, Signature


def projections(query: Tensor, planes: Tensor) -> Tensor:
    """(..., Q, D), (..., N, P, D) → (..., Q, N, P)."""
    return (query @ planes.flatten(-3, -2).mT).unflatten(-1, planes.shape[-3:-1])


def _formula(query: Tensor, planes: Tensor) -> Tensor:
    return projections(query, planes).square().sum(-1)


def _forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> Tensor | None:
    """Backward gets the projections."""
    (squares,) = outputs
    *batch, Q, N = squares.shape
    saved = squares.new_empty(*batch, N, args[1].shape[-2], Q) if save else None
    cpp.launch("projected_squares.forward", (*args, squares, saved))
    return saved


def _backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any) -> list[Tensor]:
    (grad,) = grads
    if saved is None:
        saved = _forward(args, [grad.new_empty(grad.shape)], save=True)
    gradients = [x.new_empty(x.shape) if need else None for x, need in zip(args, needs, strict=True)]
    cpp.launch("projected_squares.backward", (*args, saved, grad, *gradients))
    return [x for x in gradients if x is not None]


_INPUTS = (Input("query", "Q D"), Input("planes", "N P D"))
OP = Op(Signature("_projected_squares", _INPUTS, ("Q N",)), _formula, cpp_forward=_forward, cpp_backward=_backward)


def projected_squares(query: Tensor, planes: Tensor) -> Tensor:
    """(..., Q, D), (..., N, P, D) → (..., Q, N), in float32 or float64."""
    return OP(query, planes) if runs_cpp(query) else squared_lengths(projections(query, planes))


def squared_lengths(x: Tensor) -> Tensor:
    """`x.square().sum(-1)`, in one pass over x each way."""
    return _SquaredLengths.apply(x)


class _SquaredLengths(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=-1).square()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * grad).unsqueeze(-1)
