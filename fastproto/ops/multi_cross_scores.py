"""The s and q blocks of the weight are plain products, once a vector. A private op does what depends on the pair."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastproto import reference
from fastproto.eager import multi_cross_scores as eager
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.core.op import Op, check_call, register_composite, runs_cpp
from fastproto.ops.core.signature import Input, Signature, layer
from fastproto.ops.core.trial import Trial
from fastproto.torch_internals import can_skip_dispatcher, is_in_forward_mode, quick_apply

_VECTORS = (Input("query", "Q D"), Input("support", "N K D"))
_LAYER = (layer("weight", "H 4D"), layer("bias", "H", optional=True))
_SIGNATURE = Signature("multi_cross_scores", (*_VECTORS, *_LAYER), ("Q N K",), widens=True)

_BLOCKS = (Input("gap_weights", "H D"), Input("product_weights", "H D"))
_TERMS = (Input("query_terms", "Q H"), Input("shot_terms", "N K H"))
_PAIRS = Op(
    Signature("_pair_scores", (*_VECTORS, *_BLOCKS, *_TERMS), ("Q N K",), widens=True),
    reference.pair_scores,
    name="multi_cross_scores",
    eager=eager.PASSES,
    trial=Trial(
        {"Q": 19, "N": 7, "K": 5},
        weights=("gap_weights", "product_weights"),
        tf32_switch="matmul",
        needs_bfloat16=lambda dtype, tf32, _: dtype != torch.float64 and not tf32,  # its slopes are always float32
    ),
)


def multi_cross_scores(query: Tensor, support: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Σ_h tanh(W [s; q; |s − q|; s ⊙ q] + b)_h for every query q and shot s: HAPN's instance attention.

    It keeps H numbers for each query and each shot.

    Args:
        query: (..., Q, D).
        support: (..., N, K, D).
        weight: W, (H, 4D), as in `nn.Linear(4 * D, H)`.
        bias: b, (H).

    Returns:
        (..., Q, N, K); float32 for half-precision inputs.
    """
    dtype = check_call(_SIGNATURE, (query, support, weight, bias)).dtypes[0]
    for_shots, for_query, gap_weights, product_weights = weight.unflatten(1, (4, query.shape[-1])).unbind(1)
    if not runs_cpp(query):  # Triton would copy them in forward, and again in backward
        gap_weights = gap_weights.contiguous()
        product_weights = product_weights.contiguous()
    operands: list[Any] = [
        x if x is None or x.dtype == dtype else x.to(dtype) for x in (query, support, for_query, for_shots, bias)
    ]
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    is_eager = not torch.compiler.is_compiling() and can_skip_dispatcher(operands) and not is_in_forward_mode(operands)
    query_terms, shot_terms = (_apply_terms if needs_gradient and is_eager else _terms)(*operands)
    return _PAIRS(query, support, gap_weights, product_weights, query_terms, shot_terms)


def _terms(query: Tensor, support: Tensor, for_query: Tensor, for_shots: Tensor, bias: Tensor | None) -> Any:
    with without_autocast(query):
        return linear(query, for_query, bias), linear(support, for_shots)


class _Terms(torch.autograd.Function):
    """The two plain products. The backward of PyTorch's own would follow an autocast that is on at that time."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Any:
        ctx.save_for_backward(*operands[:4])
        return _terms(*operands)

    @staticmethod
    def backward(ctx: Any, query_grad: Tensor, shot_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, support, for_query, for_shots = ctx.saved_tensors
        needs = ctx.needs_input_grad
        query_rows = query_grad.flatten(0, -2)
        with without_autocast(query):
            return (
                query_grad @ for_query if needs[0] else None,
                shot_grad @ for_shots if needs[1] else None,
                query_rows.mT @ query.flatten(0, -2) if needs[2] else None,
                shot_grad.flatten(0, -2).mT @ support.flatten(0, -2) if needs[3] else None,
                query_rows.sum(0) if needs[4] else None,
            )


_apply_terms = quick_apply(_Terms)


def paired_cross_scores(query: Tensor, support: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same for a long batch of single queries, where one plain product over all of it beats the tiled kernel."""
    with without_autocast(query):
        return reference.multi_cross_scores(query, support, weight, bias)


register_composite(_SIGNATURE, multi_cross_scores)
