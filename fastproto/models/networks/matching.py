"""MLMAN's matching of every query with every class, token by token, in chunks of pairs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastproto.devices import chunk_size
from fastproto.models.heads.prepared import shot_weights
from fastproto.ops.layers.match_tokens import project_with_context
from fastproto.ops.layers.matching import PLAIN, MatchingLayers

TOKENS_AT_ONCE = 1 << 15  # in a chunk's pairs; in the plain layers a token takes about 20 KB until backward
_CHUNKS_KEPT_ON_A_GPU = 3  # a chunk fills up to a quarter of the card, so this many need no recomputation


class Tokens(NamedTuple):
    """Sentences whose real tokens come first, and whose padding is zero."""

    states: Tensor  # (..., T, D)
    mask: Tensor  # (..., T), bool


class Match(NamedTuple):
    logits: Tensor  # (..., Q, N); meaningless for a class with no shot
    weights: Tensor  # (..., Q, N, K), each shot's share of the prototype
    spread: Tensor  # (..., Q, N, K), ‖s_k − s‖²; 0 for a masked shot


class _Pairs(NamedTuple):
    """Queries and classes whose leading dimensions broadcast to (..., Q, N)."""

    query: Tensor  # (..., Q, 1, T, D)
    query_mask: Tensor  # (..., Q, 1, T)
    support: Tensor  # (..., 1, N, K, T, D)
    support_mask: Tensor  # (..., 1, N, K, T)
    kept: Tensor  # (..., 1, N, K), the shots that are not masked

    @property
    def shape(self) -> torch.Size:
        return torch.broadcast_shapes(*(x.shape[:-rank] for x, rank in zip(self, _RANKS, strict=True)))

    def halves(self, dim: int) -> tuple["_Pairs", "_Pairs"]:
        """Along a negative dimension of `shape`. A tensor that is broadcast along it goes whole into both."""
        parts = []
        for x, rank in zip(self, _RANKS, strict=True):
            varies = x.dim() >= rank - dim and x.shape[dim - rank] > 1
            parts.append(x.tensor_split(2, dim - rank) if varies else (x, x))
        first, second = zip(*parts, strict=True)
        return _Pairs(*first), _Pairs(*second)


_RANKS = (2, 1, 3, 2, 1)  # how many dimensions of each field of `_Pairs` follow the leading ones


@dataclass
class Matcher:
    """The formulas, over layers that a model owns."""

    project: nn.Linear  # 4D → hidden
    lstm: nn.LSTM  # hidden → hidden, each way
    compare: nn.Module  # 8 · hidden → 1
    dropout: nn.Dropout
    cross_attention: bool = True
    instance_attention: bool = True
    layers: MatchingLayers = PLAIN

    def __call__(self, query: Tokens, support: Tokens, shots: Tensor) -> Match:
        """Queries (..., Q, T), support (..., N, K, T), and the mask of its shots (..., N, K)."""
        pairs = _Pairs(
            query.states.unsqueeze(-3),
            query.mask.unsqueeze(-2),
            support.states.unsqueeze(-5),
            support.mask.unsqueeze(-4),
            shots.unsqueeze(-3),
        )
        tokens_at_once = chunk_size(TOKENS_AT_ONCE, shots.device)
        if torch.is_grad_enabled():
            tokens_at_once *= self.layers.memory_saving
        tokens_a_pair = query.mask.shape[-1] + support.mask.shape[-2] * support.mask.shape[-1]
        most_pairs = max(1, tokens_at_once // max(1, tokens_a_pair))
        chunks_kept = _CHUNKS_KEPT_ON_A_GPU if torch.is_grad_enabled() and not shots.is_cpu else 1
        if pairs.shape.numel() <= chunks_kept * most_pairs:
            return self._score(*pairs)
        return self._in_chunks(pairs, most_pairs)

    def _in_chunks(self, pairs: _Pairs, most_pairs: int) -> Match:
        """Halves the longest dimension until a chunk is small.

        Each chunk is computed again in backward, so that memory is bounded in training too.
        """
        shape = pairs.shape
        if shape.numel() <= most_pairs:
            if torch.is_grad_enabled():
                return checkpoint(self._score, *pairs, use_reentrant=False)
            return self._score(*pairs)
        longest = max(range(-len(shape), 0), key=shape.__getitem__)
        first, second = (self._in_chunks(half, most_pairs) for half in pairs.halves(longest))
        return Match(*(torch.cat(both, len(shape) + longest) for both in zip(first, second, strict=True)))

    def _score(self, query: Tensor, query_mask: Tensor, support: Tensor, support_mask: Tensor, kept: Tensor) -> Match:
        joined_shots = Tokens(support.flatten(-3, -2), support_mask.flatten(-2))
        for_query, for_support = self.match(Tokens(query, query_mask), joined_shots)
        query_vector = self.summarise(for_query, query_mask)
        shot_vectors = self.summarise(for_support.unflatten(-2, support.shape[-3:-1]), support_mask)
        if self.instance_attention:
            scores = self._similarity(query_vector.unsqueeze(-2).expand_as(shot_vectors), shot_vectors)
        else:
            scores = shot_vectors.new_zeros(shot_vectors.shape[:-1])
        weights = shot_weights(scores, kept)
        prototype = (weights.unsqueeze(-1) * shot_vectors).sum(-2)
        spread = (shot_vectors - prototype.unsqueeze(-2)).square().sum(-1) * kept
        return Match(self._similarity(query_vector, prototype), weights, spread)

    def _similarity(self, a: Tensor, b: Tensor) -> Tensor:
        return self.compare(torch.cat([a, b], -1)).squeeze(-1)

    def match(self, query: Tokens, support: Tokens) -> tuple[Tensor, Tensor]:
        """Both sides' tokens after `project`, before ReLU."""
        if self.cross_attention:
            return self.layers.match_tokens(query.states, support.states, self.project, query.mask, support.mask)
        pairs = torch.broadcast_shapes(query.states.shape[:-2], support.states.shape[:-2])
        no_context = query.states.new_zeros(1, query.states.shape[-1])
        for_query = project_with_context(query.states, no_context, self.project)
        for_support = project_with_context(support.states, no_context, self.project)
        return for_query.expand(*pairs, -1, -1), for_support.expand(*pairs, -1, -1)

    def summarise(self, x: Tensor, mask: Tensor) -> Tensor:
        """The BiLSTM's states for ReLU(x), pooled: (..., T, hidden) → (..., 4 · hidden)."""
        if x.numel() == 0:
            return x.sum(-2).tile(4)
        return self.layers.bilstm_pool(x, self.lstm, self.dropout, mask)
