"""The formulas of the private ops that fuse whole layers of a model. Weights may have leading dimensions, for vmap."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from fastproto import reference
from fastproto.reference import _kept
from fastproto.reference.dtypes import widened

_WORD = 0xFFFFFFFF  # the hash works on 32 bits, as it does in csrc/cpu/blocks/dropout.h


def _dtype(*tensors: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, (x.dtype for x in tensors))


def dropout(x: Tensor, keys: Tensor | None, rate: float) -> Tensor:
    """Dropout on (..., M, D), decided by a hash of each element's place and its row's random key (..., M)."""
    if keys is None:
        return x
    bits = (keys.long().unsqueeze(-1) + torch.arange(x.shape[-1], device=x.device) * 0x9E3779B9) & _WORD
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _WORD
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & _WORD
    return x * (bits >> 8 >= int(rate * (1 << 24))) * (1 / (1 - rate) if rate < 1 else 0)


def feature_scores(
    shots: Tensor,
    first: Tensor,
    first_bias: Tensor,
    second: Tensor,
    second_bias: Tensor,
    last: Tensor,
    last_bias: Tensor,
    keys: Tensor | None = None,
    rate: float = 1.0,
) -> Tensor:
    """(..., K, D), (A, K), (A), (B, A, K), (B), (B, K), (1), (..., D) → (..., D)."""

    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        K = weight.shape[-1]
        windows = functional.pad(x, (0, 0, K // 2, K // 2)).unfold(-2, K, 1).flatten(-2)
        return (windows @ widened(weight).flatten(-2).mT.unsqueeze(-3) + bias[..., None, None, :]).relu()

    hidden = convolve(widened(shots).mT.unsqueeze(-1), first.unsqueeze(-2), first_bias)
    hidden = convolve(hidden, second, second_bias)
    hidden = dropout(hidden[..., : shots.shape[-2], :].flatten(-2), keys, rate)
    scores = (hidden * last.mT.flatten(-2).unsqueeze(-2)).sum(-1) + last_bias
    return scores.relu().to(_dtype(shots, first, first_bias, second, second_bias, last, last_bias))


def word_attention(
    x: Tensor, filters: Tensor, filter_bias: Tensor, weight: Tensor, bias: Tensor, u: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """(..., T, E), (D, E, W), (D), (H, D), (H), (H), (..., T) → (..., D), (..., D)."""
    states = reference.token_states(x, filters, filter_bias, mask)
    dtype = _dtype(x, filters, filter_bias, weight, bias, u)
    logits = ((states @ widened(weight).mT + bias.unsqueeze(-2)).tanh() * u.unsqueeze(-2)).sum(-1)
    pooled = reference.attention_pool(states, logits, mask)
    return pooled.to(dtype), reference.masked_max_pool(states, mask).to(dtype).expand_as(pooled)


def match_tokens(
    query: Tensor,
    support: Tensor,
    query_terms: Tensor,
    support_terms: Tensor,
    weight: Tensor,
    query_mask: Tensor | None = None,
    support_mask: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """(..., A, D), (..., B, D), (..., A, H), (..., B, H), (H, 3D), (..., A), (..., B) → (..., A, H), (..., B, H)."""
    contexts = reference.cross_attention(widened(query), widened(support), query_mask, support_mask)
    sides = (query, query_terms, query_mask), (support, support_terms, support_mask)
    results = []
    for (x, terms, mask), context in zip(sides, contexts, strict=True):
        keep = _kept(mask, x).unsqueeze(-1)
        x = torch.where(keep, x, 0)
        hidden = torch.cat([context, (x - context).abs(), x * context], -1) @ widened(weight).mT + terms
        results.append(torch.where(keep, hidden, 0).to(_dtype(query, support, query_terms, support_terms, weight)))
    leading = torch.broadcast_shapes(*(y.shape[:-2] for y in results))
    return tuple(y.expand(*leading, -1, -1) for y in results)


def bilstm_pool(
    x: Tensor,
    state_weights: Tensor,
    input_weights: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    keys: Tensor | None = None,
    rate: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """(..., T, E), (2, 4H, H), (2, 4H, E), (2, 4H), (..., T), (..., T) → the maximum and the mean, each (..., 2, H)."""
    keep = _kept(mask, x).unsqueeze(-1)
    dtype = _dtype(x, input_weights, state_weights, bias)
    tokens = dropout(torch.where(keep, widened(x), 0).relu(), keys, rate)
    inputs = tokens.unsqueeze(-3) @ widened(input_weights).mT + bias.unsqueeze(-2)
    recurrent = widened(state_weights).mT
    H = state_weights.shape[-1]

    def both_ways(y: Tensor) -> Tensor:
        """Reverses the tokens of the second direction of (..., 2, T, any)."""
        return torch.stack([y[..., 0, :, :], y[..., 1, :, :].flip(-2)], -3)

    inputs = both_ways(inputs)
    moves = both_ways(torch.stack([keep, keep], -3))  # the state stands still on a masked token
    cell = state = inputs.new_zeros(1, H)
    states = [inputs[..., :0, :H] @ recurrent[..., :H]]  # empty; it gives the shape and the graph when T is 0
    for t in range(x.shape[-2]):
        gates = inputs[..., t : t + 1, :] + state @ recurrent
        let_in, forget, update, let_out = gates.unflatten(-1, (4, H)).unbind(-2)
        cell = torch.where(moves[..., t : t + 1, :], forget.sigmoid() * cell + let_in.sigmoid() * update.tanh(), cell)
        state = torch.where(moves[..., t : t + 1, :], let_out.sigmoid() * cell.tanh(), state)
        states.append(state)
    ordered = both_ways(torch.cat(states, -2))
    return reference.masked_max_pool(ordered, keep.mT).to(dtype), reference.masked_avg_pool(ordered, keep.mT).to(dtype)


def hull_bounds(query: Tensor, planes: Tensor, offsets: Tensor) -> Tensor:
    """(..., Q, D), (..., N, P, D), (..., N, P) → (..., Q, N); −inf where the result is not finite."""
    along = torch.einsum("...qd,...npd->...qnp", query, planes[..., 1:, :]) + offsets[..., None, :, 1:]
    bounds = query.square() @ planes[..., 0, :].mT + offsets[..., None, :, 0] + along[..., 0]
    return (bounds - along[..., 1:].square().sum(-1)).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
