"""MLMAN's matching of every query with every class, token by token, in chunks of pairs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastproto.devices import chunk_size
from fastproto.models.padded_lstm import padded_lstm
from fastproto.models.prototypes import shot_weights
from fastproto.ops.bilstm_pool import bilstm_pool
from fastproto.ops.cross_attention import cross_attention
from fastproto.ops.masked_pool import masked_max_avg_pool
from fastproto.ops.match_tokens import match_tokens

TOKENS_AT_ONCE = 1 << 15  # in a chunk's pairs; a token takes about 20 KB while its gradient is needed
FUSED_SAVING = 20  # and this many times less in the fused ops


class Tokens(NamedTuple):
    """Sentences whose real tokens come first, and whose padding is zero."""

    states: Tensor  # (..., T, D)
    mask: Tensor  # (..., T), bool


class Match(NamedTuple):
    logits: Tensor  # (..., Q, N); meaningless for a class with no shot
    weights: Tensor  # (..., Q, N, K), each shot's share of the prototype
    spread: Tensor  # (..., Q, N, K), ‖s_k − s‖²; 0 for a masked shot


@dataclass
class Matcher:
    """The formulas, over layers that a model owns."""

    project: nn.Linear  # 4D → hidden
    lstm: nn.LSTM  # hidden → hidden, each way
    compare: nn.Module  # 8 · hidden → 1
    dropout: nn.Dropout
    cross_attention: bool = True
    instance_attention: bool = True
    fused: bool = False  # in the C++ ops. It is settled beforehand, so that backward repeats a chunk the same way

    def __call__(self, query: Tokens, support: Tokens, shots: Tensor) -> Match:
        """Queries (..., Q, T), support (..., N, K, T), and the mask of its shots (..., N, K)."""
        tensors = [query.states.unsqueeze(-3), query.mask.unsqueeze(-2)]
        tensors += [support.states.unsqueeze(-5), support.mask.unsqueeze(-4), shots.unsqueeze(-3)]
        return self._in_chunks(tensors)

    def _in_chunks(self, tensors: list[Tensor]) -> Match:
        """Halves the longest of the dimensions (..., Q, N) until a chunk is small. Each chunk is then computed again
        in backward, so that memory is bounded in training too."""
        ranks = (2, 1, 3, 2, 1)
        cost = tensors[1].shape[-1] + math.prod(tensors[3].shape[-2:])
        limit = chunk_size(TOKENS_AT_ONCE, tensors[0].device)
        if self.fused and torch.is_grad_enabled():
            limit *= FUSED_SAVING

        def solve(parts: list[Tensor], whole: bool) -> Match:
            pairs = torch.broadcast_shapes(*(x.shape[:-rank] for x, rank in zip(parts, ranks, strict=True)))
            if pairs.numel() <= 1 or pairs.numel() * cost <= limit:
                if whole or not torch.is_grad_enabled():
                    return self._pairs(*parts)
                return checkpoint(self._pairs, *parts, use_reentrant=False)
            axis = max(range(-len(pairs), 0), key=pairs.__getitem__)
            halves = [
                x.tensor_split(2, axis - rank) if x.dim() >= rank - axis and x.shape[axis - rank] > 1 else (x, x)
                for x, rank in zip(parts, ranks, strict=True)
            ]
            first, second = (solve(list(half), False) for half in zip(*halves, strict=True))
            return Match(*(torch.cat(both, len(pairs) + axis) for both in zip(first, second, strict=True)))

        return solve(tensors, True)

    def _pairs(self, query: Tensor, query_mask: Tensor, support: Tensor, support_mask: Tensor, shots: Tensor) -> Match:
        joined = support.flatten(-3, -2)
        for_query, for_support = self.match(Tokens(query, query_mask), Tokens(joined, support_mask.flatten(-2)))
        q = self.summarise(for_query, query_mask)
        s = self.summarise(for_support.unflatten(-2, support.shape[-3:-1]), support_mask)
        if self.instance_attention:
            scores = self.compare(torch.cat([q.unsqueeze(-2).expand_as(s), s], -1)).squeeze(-1)
        else:
            scores = s.new_zeros(s.shape[:-1])
        weights = shot_weights(scores, shots)
        prototype = (weights.unsqueeze(-1) * s).sum(-2)
        spread = (s - prototype.unsqueeze(-2)).square().sum(-1) * shots
        return Match(self.compare(torch.cat([q, prototype], -1)).squeeze(-1), weights, spread)

    def match(self, query: Tokens, support: Tokens) -> tuple[Tensor, Tensor]:
        """Both sides' tokens after `project`, before ReLU."""
        x, y = query.states, support.states
        if not self.cross_attention:
            pairs, zero = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.new_zeros(1, x.shape[-1])
            return self.fuse(x, zero).expand(*pairs, -1, -1), self.fuse(y, zero).expand(*pairs, -1, -1)
        if self.fused:
            return match_tokens(x, y, self.project, query.mask, support.mask)
        for_query, for_support = cross_attention(x, y, query.mask, support.mask)
        return self.fuse(x, for_query), self.fuse(y, for_support)

    def fuse(self, x: Tensor, context: Tensor) -> Tensor:
        """W [x; context; |x − context|; x ⊙ context]. The first block applies once a sentence, not a pair."""
        own, *blocks = self.project.weight.chunk(4, 1)
        total = functional.linear(x, own, self.project.bias)
        for features, block in zip([context, (x - context).abs(), x * context], blocks, strict=True):
            total = total + functional.linear(features, block)
        return total

    def summarise(self, x: Tensor, mask: Tensor) -> Tensor:
        """The BiLSTM's states for ReLU(x), pooled: (..., T, hidden) → (..., 4 · hidden)."""
        leading, T = x.shape[:-2], x.shape[-2]
        if x.numel() == 0:
            return x.sum(-2).tile(4)
        if self.fused:
            return bilstm_pool(x, self.lstm, self.dropout, mask)
        mask = mask.expand(*leading, T).flatten(0, -2)
        states = padded_lstm(self.lstm, self.dropout(x.relu()).flatten(0, -3), mask)
        return masked_max_avg_pool(states, mask).view(*leading, -1)
