"""A few queries at a time are scored against all the shots, and the scores are reduced in tiles of one class each.

The scores have a row for each shot and a column for each query, so that a class's scores are whole rows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.eager import weighted_sqdist
from fastproto.eager.chosen_pairs import pair_gradients
from fastproto.eager.chunks import Chunks, numbers_at_once
from fastproto.eager.common import Passes, as_keys, first_maxima, kept_or_lowest, kept_or_zero
from fastproto.eager.groups import Tiles, first_maxima_by_group, flat_groups, maxima_by_group, sums_by_group
from fastproto.eager.nearest_prototypes import distance_terms
from fastproto.reference.dtypes import wide_dtype, widened

_ROOM = 8  # on a CPU, a block of scores may be this many times the usual chunk
_MOST_ROUNDS = 8  # for a larger k, sorting the scores is quicker than taking one winner after another
_INPUTS = ("Q D", "S D", "S", "N")
# These cut the batch alone. `_Shots` then takes the queries in blocks, so that it sorts the shots once.
_FORWARD = Chunks(_INPUTS, ("Q N", "Q N k"), "", lambda Q, S, D, N, k=1: max(Q * (S + N * k), S * D))
_BACKWARD = Chunks(_INPUTS, ("Q N",), "", _FORWARD.numbers)


def _inverse_lengths(x: Tensor) -> Tensor:
    """(..., 1), and 0 for a zero vector."""
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide_dtype(x.dtype))
    return lengths.reciprocal().masked_fill_(lengths == 0, 0)


def _through_unit(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, from that of `x` scaled to unit length."""
    inverse = _inverse_lengths(x)
    unit = x * inverse
    along = (gradient * unit).sum(-1, keepdim=True)
    return kept_or_zero(torch.addcmul(gradient, unit, along, value=-1).mul_(inverse), inverse != 0)


class _Shots:
    """The shots of a chunk of the batch, which is flattened into one set of groups."""

    def __init__(
        self, shots: Tensor, labels: Tensor, result: Tensor, scale: float, metric: str, by_products: bool
    ) -> None:
        self.batch = result.shape[:-2]
        self.Q, self.N = result.shape[-2:]
        self.S = shots.shape[-2]
        self.scale = scale
        self.metric = metric
        self.by_products = by_products
        self.vectors = self.as_compared(shots)
        self.count = self.batch.numel() * (self.N + 1)
        self.groups = flat_groups(labels, self.batch, self.N)
        self.tiles = Tiles(self.groups, self.count)
        self.own_rows = self.tiles.rows.flatten() % self.S  # within their element of the batch
        self.sorted = None
        if shots.is_cpu and not self.batch and len(self.own_rows) * shots.shape[-1] <= _ROOM * numbers_at_once(shots):
            self.sorted = self.vectors.index_select(0, self.own_rows)
            self.padding = (self.tiles.rows.flatten() == self.S).nonzero().flatten()

    def as_compared(self, x: Tensor) -> Tensor:
        return x * _inverse_lengths(x) if self.metric == "cosine" else widened(x)

    def blocks(self, numbers_a_group: int = 1) -> list[slice]:
        """Of the queries. Each has its scores, and so many numbers for each group."""
        numbers = numbers_at_once(self.vectors) * (_ROOM if self.vectors.is_cpu else 1)
        size = max(1, numbers // (self.tiles.rows.numel() + self.count * numbers_a_group))
        return [slice(start, start + size) for start in range(0, self.Q, size)]

    def scores(self, query: Tensor) -> Tensor:
        """(batch · S + 1, queries). The last row is −inf, for the padding."""
        rows = query.new_empty(len(self.groups) + 1, query.shape[-2])
        rows[-1] = -math.inf
        self._compare(query.expand(*self.batch, -1, -1), self.vectors, rows[:-1].view(*self.batch, self.S, -1))
        return rows

    def tiled_scores(self, query: Tensor) -> Tensor:
        """(tiles, size, queries). Where the shots are few numbers, sorting them once beats sorting all their scores."""
        if self.sorted is None:
            return self.tiles.of(self.scores(query))
        scores = query.new_empty(len(self.sorted), query.shape[-2])
        self._compare(query, self.sorted, scores)
        return scores.index_fill_(0, self.padding, -math.inf).view(*self.tiles.rows.shape, -1)

    def _compare(self, query: Tensor, shots: Tensor, scores: Tensor) -> None:
        if self.metric == "sqdist":
            weighted_sqdist.fill([query, shots, None], scores.mT, self.by_products)
        else:
            torch.matmul(shots, query.mT, out=scores)
        factor = -self.scale if self.metric == "sqdist" else self.scale
        if factor != 1:
            scores.mul_(factor)

    def by_query(self, of_groups: Tensor) -> Tensor:
        """(groups, queries) → (..., queries, N)."""
        return of_groups.view(*self.batch, self.N + 1, -1)[..., 1:, :].mT

    def best(self, tiles: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The sum of each class's k best scores, (..., queries, N), and their rows or −1, (..., queries, N, k).

        They lie in the k tiles whose own best are the best, so only those are searched.
        """
        size, columns = tiles.shape[1:]
        chosen = self._best_tiles(tiles, k)
        places = chosen.clamp(min=0).view(-1, 1, columns).expand(-1, size, -1)
        candidates = tiles.gather(0, places).view(self.count, -1, columns)
        # A tile's padding comes last, and so loses every tie with a real score of −inf.
        keys = kept_or_lowest(as_keys(candidates).unflatten(1, (-1, size)), (chosen >= 0).unsqueeze(2)).flatten(1, 2)
        rounds = []
        for _ in range(k):
            rounds.append(first_maxima(keys)[1])
            keys.scatter_(1, rounds[-1], -math.inf)
        taken = torch.cat(rounds, 1)
        has_shot = torch.arange(k, device=tiles.device).unsqueeze(-1) < self.tiles.counts.view(-1, 1, 1)
        totals = kept_or_zero(candidates.gather(1, taken), has_shot).sum(1).masked_fill_(~has_shot[:, 0], -math.inf)
        rows = self.own_rows[size * chosen.gather(1, taken // size) + taken % size].where(has_shot, -1)
        return self.by_query(totals), rows.view(*self.batch, self.N + 1, k, columns)[..., 1:, :, :].movedim(-1, -3)

    def best_by_sorting(self, scores: Tensor, k: int, with_rows: bool) -> tuple[Tensor, Tensor | None]:
        """`best`, at a cost that does not grow with k."""
        values, by_value = scores[:-1].mT.sort(descending=True, stable=True)
        groups, by_group = self.groups[by_value].sort(stable=True)
        counts = self.tiles.counts.unsqueeze(-1)
        starts = counts.cumsum(0) - counts
        ranks = torch.arange(len(self.groups), device=scores.device).unsqueeze(-1) - starts[groups[0]]
        totals = sums_by_group(kept_or_zero(values.gather(1, by_group).mT, ranks < k), groups[0], self.count)
        totals = self.by_query(totals.masked_fill_(counts == 0, -math.inf))
        if not with_rows:
            return totals, None
        slots = torch.arange(k, device=scores.device)
        rows = (by_value.gather(1, by_group) % self.S)[:, (starts + slots).clamp_(max=len(self.groups) - 1)]
        rows = rows.masked_fill_(slots >= counts, -1).view(-1, *self.batch, self.N + 1, k)
        return totals, rows[..., 1:, :].movedim(0, -3)

    def _best_tiles(self, tiles: Tensor, k: int) -> Tensor:
        """Up to k of each group, in their own order, (groups, k, queries); −1 where there are no more."""
        count, _, columns = tiles.shape
        tops = tiles.new_empty(count + 1, columns)  # the last row takes what the groups without a tile strike out
        tops[:-1] = as_keys(tiles.amax(1))
        rounds = []
        for _ in range(min(k, count)):
            rounds.append(first_maxima_by_group(tops[:-1], self.tiles.groups, self.count))
            tops.scatter_(0, rounds[-1] % (count + 1), -math.inf)
        return rounds[0].unsqueeze(1) if len(rounds) == 1 else torch.stack(rounds, 1).sort(1).values

    def softmax_terms(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's largest finite score, and its sum of exp(score − largest), each (groups, queries)."""
        tops = maxima_by_group(as_keys(tiles.amax(1)), self.tiles.groups, self.count)
        tops.masked_fill_(tops.abs() >= torch.finfo(tops.dtype).max, 0)
        sums = tiles.sub_(tops.index_select(0, self.tiles.groups).unsqueeze(1)).exp_().sum(1)
        return tops, sums_by_group(sums, self.tiles.groups, self.count)


def _takes_products(args: Sequence[Any], result: Tensor) -> bool:
    query, shots, *_, metric, _, _ = args
    pairs = result.shape[:-1].numel() * shots.shape[-2]
    return metric == "sqdist" and weighted_sqdist.takes_products(query, shots, None, pairs)


def _forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> Tensor | None:
    """Returns the winning rows, if there are any and backward may follow."""
    scale, metric, reduce, k = args[4:]
    (out,) = outputs
    by_products = _takes_products(args, out)
    all_winners = out.new_empty(*out.shape, k, dtype=torch.int64) if save and reduce != "logsumexp" else None

    def fill(query: Tensor, support: Tensor, labels: Tensor, _: Tensor, out: Tensor, winners: Tensor | None) -> None:
        shots = _Shots(support, labels, out, scale, metric, by_products)
        sorts = k > _MOST_ROUNDS
        numbers_a_group = 1 if reduce == "logsumexp" else k * shots.tiles.rows.shape[1]
        if sorts:  # that makes several tensors of int64
            numbers_a_group = 8 * len(shots.groups) // shots.count + k * (winners is not None)
        for block in shots.blocks(numbers_a_group):
            queries = shots.as_compared(query[..., block, :])
            rows = None
            if reduce == "logsumexp":
                tops, sums = shots.softmax_terms(shots.tiled_scores(queries))
                out[..., block, :] = shots.by_query(sums.log_().add_(tops))
            elif sorts:
                out[..., block, :], rows = shots.best_by_sorting(shots.scores(queries), k, winners is not None)
            else:
                out[..., block, :], rows = shots.best(shots.tiled_scores(queries), k)
            if winners is not None and rows is not None:
                winners[..., block, :, :] = rows

    _FORWARD.fill(fill, args[:4], [out, all_winners])
    return all_winners


def _logsumexp_gradients(
    needs: Sequence[bool], query: Tensor, support: Tensor, labels: Tensor, _: Tensor, grad: Tensor, **options: Any
) -> tuple[Tensor | None, ...]:
    is_kept = None if labels.is_cpu and labels.min() >= 0 else (labels >= 0).unsqueeze(-1)
    support = kept_or_zero(support, is_kept)
    shots = _Shots(support, labels, grad, **options)
    grad_query = grad.new_empty(*shots.batch, *query.shape[-2:]) if needs[0] else None
    grad_shots = grad.new_zeros(*shots.batch, *support.shape[-2:]) if needs[1] else None
    for block in shots.blocks():
        queries = shots.as_compared(query[..., block, :]).expand(*shots.batch, -1, -1)
        scores = shots.scores(queries)
        tops, sums = shots.softmax_terms(shots.tiles.of(scores))
        of_groups = torch.nn.functional.pad(grad[..., block, :].mT, (0, 0, 1, 0)).flatten(0, -2)
        shares = scores[:-1].sub_(tops.index_select(0, shots.groups)).exp_()
        shares.mul_((shots.scale * of_groups / sums).index_select(0, shots.groups))
        shares = kept_or_zero(shares.view(*shots.batch, shots.S, -1), is_kept)
        if shots.metric == "sqdist":
            inputs = [queries, shots.vectors.expand(*shots.batch, -1, -1), None]
            found = weighted_sqdist.gradients(inputs, shares.neg_().mT, (*needs[:2], False), shots.by_products)
            if grad_query is not None:
                grad_query[..., block, :] = found[0]
            if grad_shots is not None:
                grad_shots += found.pop()
            continue
        if grad_query is not None:
            grad_query[..., block, :] = shares.mT @ shots.vectors
        if grad_shots is not None:
            totals, weights, terms = (x.reshape(-1, *x.shape[-2:]) for x in (grad_shots, shares, queries))
            totals.baddbmm_(weights, terms)
    if shots.metric == "cosine":
        grad_query = None if grad_query is None else _through_unit(grad_query, query)
        grad_shots = None if grad_shots is None else _through_unit(grad_shots, support)
    return grad_query, None if grad_shots is None else kept_or_zero(grad_shots, is_kept)


def _winner_gradients(args: Sequence[Any], grad: Tensor, needs: Sequence[bool], winners: Tensor) -> list[Tensor]:
    query, shots, _, _, scale, metric = args[:6]
    of_pairs = (scale * grad).unsqueeze(-1).expand(winners.shape).flatten(-2)
    chosen = winners.flatten(-2)
    if metric == "sqdist":
        return pair_gradients(distance_terms, [query, shots, None], -of_pairs, chosen, needs)
    if metric == "dot":
        return pair_gradients(_product_terms, [query, shots], of_pairs, chosen, needs)
    units = [x * _inverse_lengths(x) for x in (query, shots)]
    of_units = pair_gradients(_product_terms, units, of_pairs, chosen, needs)
    wanted = [x for x, need in zip((query, shots), needs, strict=False) if need]
    # A dropped row has no gradient, and its own NaN must not give it one.
    return [
        kept_or_zero(_through_unit(gradient, x), (gradient != 0).any(-1, keepdim=True)).to(x.dtype).contiguous()
        for gradient, x in zip(of_units, wanted, strict=True)
    ]


def _product_terms(query: Tensor, shots: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return shots * grad, query * grad


def _backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any) -> list[Tensor]:
    scale, metric, reduce, _ = args[4:]
    (grad,) = grads
    if reduce == "logsumexp":
        options = {"scale": scale, "metric": metric, "by_products": _takes_products(args, grad)}
        return _BACKWARD.backward(functools.partial(_logsumexp_gradients, **options), args[:4], grads, needs)
    if saved is None:
        saved = _forward(args, [grad.new_empty(grad.shape)], save=True)
    return _winner_gradients(args, grad, needs, saved)


PASSES = Passes(_forward, _backward)
