"""The s and q blocks of the weight are plain products, once a vector. A private op does what depends on the pair."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastproto import reference
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.core.op import Op, check_call, register_composite
from fastproto.ops.core.signature import Input, Signature, layer

_VECTORS = (Input("query", "Q D"), Input("support", "N K D"))
_LAYER = (layer("weight", "H 4D"), layer("bias", "H", optional=True))
_SIGNATURE = Signature("multi_cross_scores", (*_VECTORS, *_LAYER), ("Q N K",), widens=True)

_BLOCKS = (Input("gap_weights", "H D"), Input("product_weights", "H D"))
_TERMS = (Input("query_terms", "Q H"), Input("shot_terms", "N K H"))
_PAIRS = Op(
    Signature("_pair_scores", (*_VECTORS, *_BLOCKS, *_TERMS), ("Q N K",), widens=True),
    reference.pair_scores,
    "multi_cross_scores",
)


def multi_cross_scores(query: Tensor, support: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Σ_h tanh(W [s; q; |s − q|; s ⊙ q] + b)_h for every query q and shot s: HAPN's instance attention.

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
    with without_autocast(query):
        query_terms = _linear_in(dtype, query, for_query, bias)
        shot_terms = _linear_in(dtype, support, for_shots, None)
    return _PAIRS(query, support, gap_weights, product_weights, query_terms, shot_terms)


def _linear_in(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dtype == weight.dtype == dtype and (bias is None or bias.dtype == dtype):
        return linear(x, weight, bias)  # even a `to` that does nothing costs a microsecond
    return linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def paired_cross_scores(query: Tensor, support: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same for a long batch of single queries, where one plain product over all of it beats the tiled kernel."""
    with without_autocast(query):
        return reference.multi_cross_scores(query, support, weight, bias)


register_composite(_SIGNATURE, multi_cross_scores)
