"""Every op as its formula in plain PyTorch: the truth that the kernels are tested against.

Half precision is computed in float32. Masked values are replaced before any arithmetic, so that a NaN under a
mask reaches neither a result nor a gradient.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.reference.by_class import class_scores as class_scores
from fastproto.reference.by_class import segment_pool as segment_pool
from fastproto.reference.dtypes import widened
from fastproto.reference.maxsim import maxsim as maxsim
from fastproto.reference.transport import emd as emd


def _kept(mask: Tensor | None, rows: Tensor) -> Tensor:
    """The mask of `rows` (..., T, D) as bool (..., T)."""
    if mask is None:
        return rows.new_ones(rows.shape[-2], dtype=torch.bool)
    if mask.is_floating_point():
        raise TypeError("a mask must be bool or integer; pass `mask != 0`, or `mask == 0` for an additive mask")
    return mask.bool()


def masked_softmax(logits: Tensor, keep: Tensor) -> Tensor:
    """Softmax over the last dimension's kept entries. The others are 0, as is a row with none kept."""
    logits = torch.where(keep, logits, -math.inf)
    return torch.where(keep, torch.where(keep.any(-1, keepdim=True), logits, 0).softmax(-1), 0)


def first_maximum(x: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum over the tokens that `keep` (..., T, 1) keeps, or 0, and the first token that reaches it."""
    kept = torch.where(keep, x, -math.inf)
    if x.shape[-2] == 0:
        return kept.sum(-2).to(x.dtype), kept.sum(-2).long()
    wins = keep & ((kept == kept.amax(-2, keepdim=True)) | kept.isnan())
    first = wins.to(torch.uint8).argmax(-2, keepdim=True)
    return torch.where(keep.any(-2), kept.gather(-2, first).squeeze(-2), 0), first.squeeze(-2)


def masked_max_pool(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """(..., T, D), (..., T) → (..., D). The first of equal maxima gets the gradient."""
    return first_maximum(x, _kept(mask, x).unsqueeze(-1))[0]


def masked_avg_pool(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """(..., T, D), (..., T) → (..., D)."""
    keep = _kept(mask, x).unsqueeze(-1)
    return (torch.where(keep, widened(x), 0).sum(-2) / keep.sum(-2).clamp(min=1)).to(x.dtype)


def masked_max_avg_pool(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """(..., T, D), (..., T) → (..., 2D)."""
    return torch.cat([masked_max_pool(x, mask), masked_avg_pool(x, mask)], -1)


def attention_pool(x: Tensor, logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """(..., T, D), (..., T), (..., T) → (..., D)."""
    keep = _kept(mask, x)
    weights = masked_softmax(widened(logits), keep).unsqueeze(-1)
    return (weights * torch.where(keep.unsqueeze(-1), widened(x), 0)).sum(-2).to(torch.result_type(x, logits))


def token_states(x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
    """ReLU(conv1d(x)): (..., T, E), (..., D, E, W), (..., D), (..., T) → (..., T, D), in float32 or wider."""
    T = x.shape[-2]
    W = weight.shape[-1]
    padded = functional.pad(torch.where(_kept(mask, x).unsqueeze(-1), widened(x), 0), (0, 0, (W - 1) // 2, W // 2))
    windows = torch.stack([padded[..., w : w + T, :] for w in range(W)], -1).flatten(-2)
    states = windows @ widened(weight).flatten(-2).mT
    return (states if bias is None else states + bias.unsqueeze(-2)).relu()


def conv_max_and_winners(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, pool_mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`conv_max_pool`, and the token that each maximum comes from; −1 where the maximum is 0."""
    states = token_states(x, weight, bias, mask)
    keep = _kept(mask, x)
    if pool_mask is not None:
        states = states.unsqueeze(-3)
        keep = keep.unsqueeze(-2) & _kept(pool_mask, x)
    maximum, first = first_maximum(states, keep.unsqueeze(-1))
    dtype = torch.promote_types(torch.result_type(x, weight), (x if bias is None else bias).dtype)
    return maximum.to(dtype), torch.where(maximum == 0, -1, first)


def conv_max_pool(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, pool_mask: Tensor | None = None
) -> Tensor:
    """(..., T, E), (D, E, W), (D), (..., T) → (..., D); with `pool_mask` (..., P, T), → (..., P, D)."""
    return conv_max_and_winners(x, weight, bias, mask, pool_mask)[0]


def weighted_sqdist(query: Tensor, prototypes: Tensor, feature_scores: Tensor | None = None) -> Tensor:
    """(..., Q, D), (..., N, D), (..., N, D) → (..., Q, N)."""
    squares = (widened(query).unsqueeze(-2) - widened(prototypes).unsqueeze(-3)).square()
    if feature_scores is not None:
        squares = squares * widened(feature_scores).unsqueeze(-3)
    return squares.sum(-1)


def smallest(distances: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k smallest of the last dimension and their places, in order. NaN counts as −inf, and the first wins a tie."""
    places = distances.masked_fill(distances.isnan(), -math.inf).argsort(dim=-1, stable=True)[..., :k]
    return distances.gather(-1, places), places


def nearest_prototypes(
    query: Tensor, prototypes: Tensor, k: int = 1, feature_scores: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """(..., Q, D), (..., N, D), k, (..., N, D) → (..., Q, k), (..., Q, k)."""
    return smallest(weighted_sqdist(query, prototypes, feature_scores), k)


def instance_scores(query: Tensor, support: Tensor) -> Tensor:
    """(..., Q, D), (..., N, K, D) → (..., Q, N, K)."""
    return (widened(query)[..., None, None, :] * widened(support).unsqueeze(-4)).tanh().sum(-1)


def attended_sqdist(
    query: Tensor,
    support: Tensor,
    logits: Tensor,
    feature_scores: Tensor | None = None,
    support_mask: Tensor | None = None,
) -> Tensor:
    """(..., Q, D), (..., N, K, D), (..., Q, N, K), (..., N, D), (..., N, K) → (..., Q, N)."""
    keep = _kept(support_mask, support)
    keep = keep.expand(*keep.shape[:-2], *support.shape[-3:-1]).unsqueeze(-3)
    present = keep.any(-1)
    weights = masked_softmax(widened(logits), keep)
    # The weights sum to 1, so q − Σ a s = Σ a (q − s), which keeps its digits far from the origin.
    to_shots = torch.where(keep.unsqueeze(-1), widened(query)[..., None, None, :] - widened(support).unsqueeze(-4), 0)
    squares = (weights.unsqueeze(-1) * to_shots).sum(-2).square()
    if feature_scores is not None:
        squares = squares * torch.where(present.unsqueeze(-1), widened(feature_scores).unsqueeze(-3), 0)
    return torch.where(present, squares.sum(-1), math.inf)


def multi_cross_scores(query: Tensor, support: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., Q, D), (..., N, K, D), (H, 4D), (H) → (..., Q, N, K)."""
    q, s = torch.broadcast_tensors(widened(query)[..., None, None, :], widened(support).unsqueeze(-4))
    hidden = torch.cat([s, q, (s - q).abs(), s * q], -1) @ widened(weight).T
    return (hidden if bias is None else hidden + widened(bias)).tanh().sum(-1)


def pair_scores(
    query: Tensor,
    support: Tensor,
    gap_weights: Tensor,
    product_weights: Tensor,
    query_terms: Tensor,
    shot_terms: Tensor,
) -> Tensor:
    """`multi_cross_scores`, given the last two blocks of its weight, (..., H, D), and what the rest of the layer
    makes of each query, (..., Q, H), and each shot, (..., N, K, H)."""
    q = widened(query).unsqueeze(-2)
    s = widened(support).flatten(-3, -2).unsqueeze(-3)
    hidden = (s - q).abs() @ widened(gap_weights).mT.unsqueeze(-3) + (s * q) @ widened(product_weights).mT.unsqueeze(-3)
    hidden = hidden + query_terms.unsqueeze(-2) + shot_terms.flatten(-3, -2).unsqueeze(-3)
    return hidden.tanh().sum(-1).unflatten(-1, support.shape[-3:-1])


def cross_attention(
    query: Tensor,
    support: Tensor,
    query_mask: Tensor | None = None,
    support_mask: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """(..., Tq, D), (..., Ts, D), (..., Tq), (..., Ts) → (..., Tq, D), (..., Ts, D)."""
    keep = _kept(query_mask, query).unsqueeze(-1) & _kept(support_mask, support).unsqueeze(-2)
    rows = keep.any(-1, keepdim=True)
    columns = keep.mT.any(-1, keepdim=True)
    q = torch.where(rows, widened(query), 0)
    s = torch.where(columns, widened(support), 0)
    scores = scale * (q @ s.mT)
    for_query = masked_softmax(scores, keep) @ s
    for_support = masked_softmax(scores.mT, keep.mT) @ q
    dtype = torch.result_type(query, support)
    return torch.where(rows, for_query, 0).to(dtype), torch.where(columns, for_support, 0).to(dtype)
