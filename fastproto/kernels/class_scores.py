"""The sum of the k best, or the log-sum-exp, of a query's similarities to each class's shots.

A program owns a tile of the queries and a group of classes, whose shots go by in sorted order. One tile of scores may
hold several classes, or a part of one, so each class's part is reduced under a mask.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.class_scores_backward import backward
from fastproto.kernels.class_similarity import input_place, options_for, tile_of_scores, vectors_of
from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers
from fastproto.kernels.common.best_list import (
    LONGEST_LIST_OF_A_WHOLE_TILE,
    NO_PLACE,
    is_ahead,
    most_promising,
    worst_entry,
)
from fastproto.kernels.common.grouping import sort_rows
from fastproto.kernels.common.indexing import divide, element_of, row_pointers, rows_inside
from fastproto.kernels.common.pieces import WARPS_TO_FILL_A_GPU, cdiv, unused
from fastproto.kernels.distance_screen import exact_distances, lower_bounds

_SIZES = [*LAYOUT, "QueryLengths", "ShotLengths", "Labels", "Order", "Bounds", "Q", "S", "N", "group_size"]


@triton.jit
def _place_of_program(
    Bounds: tl.tensor, layout: tl.tuple, Q: tl.tensor, N: tl.tensor, group_size: tl.tensor, BLOCK_Q: tl.constexpr
) -> tl.tuple:
    """Its batch element, its first query, and the start and the length of its group's shots in the sorted order."""
    rest, query_tile = divide(tl.program_id(0), tl.cdiv(Q, BLOCK_Q))
    number, group = divide(rest, tl.cdiv(N, group_size))
    batch = (number, layout[0], layout[1], layout[2])
    Bounds += element_of(batch, input_place("labels")) * (N + 1)
    start = tl.load(Bounds + group * group_size)
    length = tl.load(Bounds + tl.minimum(N, (group + 1) * group_size)) - start
    return batch, query_tile * BLOCK_Q, start, length.to(tl.int32)


@triton.jit(do_not_specialize=_SIZES)
def _logsumexp(
    Query: tl.tensor, Shots: tl.tensor, QueryLengths: tl.tensor, ShotLengths: tl.tensor, Labels: tl.tensor,
    Order: tl.tensor, Bounds: tl.tensor, Out: tl.tensor, Statistics: tl.tensor, scale: tl.float64,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, S: tl.tensor, N: tl.tensor,
    group_size: tl.tensor, D: tl.constexpr, METRIC: tl.constexpr, PRECISION: tl.constexpr, ACC: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Statistics, (Q, N, 2) or None, gets the largest score and the sum of exp(score − largest)."""
    batch, q, start, length = _place_of_program(Bounds, (middle, inner, varies), Q, N, group_size, BLOCK_Q)
    Labels += element_of(batch, input_place("labels")) * S
    Order += element_of(batch, input_place("labels")) * S + start
    Bounds += element_of(batch, input_place("labels")) * (N + 1)
    inside = rows_inside(q, Q, BLOCK_Q)
    results = (batch[0].to(tl.int64) * Q + q + tl.arange(0, BLOCK_Q)[:, None]) * N

    top = tl.full((BLOCK_Q, 1), float("-inf"), ACC)
    total = tl.zeros((BLOCK_Q, 1), ACC)
    for first in tl.range(0, length, BLOCK_S, disable_licm=True):
        places = first + tl.arange(0, BLOCK_S)
        rows = tl.load(Order + tl.minimum(places, length - 1))
        scores = tile_of_scores(
            (Query, Shots, QueryLengths, ShotLengths), batch, q, rows, Q, S, tl.full((), scale, ACC),
            D, METRIC, PRECISION, ACC, BLOCK_Q, BLOCK_D,
        )  # fmt: skip
        place = first
        while place < tl.minimum(length, first + BLOCK_S):
            n = tl.load(Labels + tl.load(Order + place))
            stop = (tl.load(Bounds + n + 1) - start).to(tl.int32)
            own = tl.where((places[None, :] >= place) & (places[None, :] < stop), scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(own, 1, keep_dims=True))
            shift = tl.where(tl.abs(new_top) == float("inf"), 0, new_top)
            total = total * tl.exp(top - shift) + tl.sum(tl.exp(own - shift), 1, keep_dims=True)
            top = new_top
            if stop <= first + BLOCK_S:
                tl.store(Out + results + n, shift + tl.log(total), inside)
                if Statistics is not None:
                    tl.store(Statistics + 2 * (results + n), top, inside)
                    tl.store(Statistics + 2 * (results + n) + 1, total, inside)
                top = tl.full((BLOCK_Q, 1), float("-inf"), ACC)
                total = tl.zeros((BLOCK_Q, 1), ACC)
            place = stop


@triton.jit
def _may_enter(cost: tl.tensor, place: tl.tensor, worst: tl.tensor, worst_place: tl.tensor) -> tl.tensor:
    """Whether a shot may beat the list's worst entry. A bound of −inf may also hide a NaN."""
    return is_ahead(cost, place, worst, worst_place) | ((cost == float("-inf")) & (place < NO_PLACE))


@triton.jit(do_not_specialize=[*_SIZES, "pieces", "k"])
def _best(
    Query: tl.tensor, Shots: tl.tensor, QueryLengths: tl.tensor, ShotLengths: tl.tensor, Labels: tl.tensor,
    Order: tl.tensor, Bounds: tl.tensor, Out: tl.tensor, Winners: tl.tensor, Listed: tl.tensor, scale: tl.float64,
    middle: tl.tensor, inner: tl.tensor, varies: tl.tensor, Q: tl.tensor, S: tl.tensor, N: tl.tensor,
    group_size: tl.tensor, pieces: tl.tensor, k: tl.tensor, SLOTS: tl.constexpr, D: tl.constexpr,
    METRIC: tl.constexpr, PRECISION: tl.constexpr, ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Keeps each query's k lowest costs, which are negated scores. Winners, (Q, N, k) or None, gets their rows.

    Where the classes are pieces, Listed gets the winners' scores. For distances a tile holds lower bounds of the
    costs, and only a shot that may enter the list is measured.
    """
    batch, q, start, length = _place_of_program(Bounds, (middle, inner, varies), Q, N, group_size, BLOCK_Q)
    Labels += element_of(batch, input_place("labels")) * S
    Order += element_of(batch, input_place("labels")) * S + start
    Bounds += element_of(batch, input_place("labels")) * (N + 1)
    inside = rows_inside(q, Q, BLOCK_Q)
    results = (batch[0].to(tl.int64) * Q + q + tl.arange(0, BLOCK_Q)[:, None]) * N
    factor = tl.full((), scale, ACC)
    QueryRows = row_pointers(Query + element_of(batch, input_place("query")) * Q * D, q, Q, D, BLOCK_Q)
    OwnShots = Shots + element_of(batch, input_place("shots")) * S * D

    slots = tl.arange(0, SLOTS)[None, :]
    best = tl.full((BLOCK_Q, SLOTS), float("inf"), ACC)
    chosen = tl.broadcast_to(slots + NO_PLACE, (BLOCK_Q, SLOTS))
    nan_seen = tl.zeros((BLOCK_Q, 1), ACC)  # NaN is kept out of the list
    for first in tl.range(0, length, BLOCK_S, disable_licm=True):
        rows = tl.load(Order + tl.minimum(first + tl.arange(0, BLOCK_S), length - 1))
        places = first + tl.arange(0, BLOCK_S)[None, :]
        if METRIC == "sqdist":
            Centre = OwnShots + tl.load(Order) * D
            bounds = lower_bounds(QueryRows, OwnShots + rows[:, None] * D, None, Centre, D, ACC, BLOCK_D)
            costs = tl.where(factor > 0, factor * bounds.to(ACC), float("-inf"))
        else:
            costs = tile_of_scores(
                (Query, Shots, QueryLengths, ShotLengths), batch, q, rows, Q, S, -factor,
                D, METRIC, PRECISION, ACC, BLOCK_Q, BLOCK_D,
            )  # fmt: skip
        place = first
        while place < tl.minimum(length, first + BLOCK_S):
            n = tl.load(Labels + tl.load(Order + place))
            stop = (tl.load(Bounds + n + 1) - start).to(tl.int32)
            is_own = (places >= place) & (places < stop)
            nan_seen += tl.sum(tl.where(is_own & (costs != costs), costs, 0), 1, keep_dims=True)
            worst, worst_place = worst_entry(best, chosen, slots < k)
            lowest, taken = most_promising(costs, places, is_own)
            wanted = inside & _may_enter(lowest, taken, worst, worst_place)
            while tl.max(wanted.to(tl.int32)) > 0:
                cost = lowest
                if METRIC == "sqdist":
                    Taken = OwnShots + tl.load(Order + taken, wanted, other=0) * D
                    cost = factor * exact_distances(QueryRows, Taken, None, wanted, D, ACC)
                    nan_seen = tl.where(wanted & (cost != cost), cost, nan_seen)
                is_better = (cost < worst) | ((cost == worst) & (taken < worst_place))
                replaced = wanted & is_better & (chosen == worst_place)
                best = tl.where(replaced, cost, best)
                chosen = tl.where(replaced, taken, chosen)
                worst, worst_place = worst_entry(best, chosen, slots < k)
                costs = tl.where(places == taken, float("nan"), costs)
                lowest, taken = most_promising(costs, places, is_own)
                wanted = inside & _may_enter(lowest, taken, worst, worst_place)
            if stop <= first + BLOCK_S:
                is_filled = chosen < NO_PLACE
                tl.store(Out + results + n, nan_seen - tl.sum(tl.where(is_filled, best, 0), 1, keep_dims=True), inside)
                if Winners is not None:
                    winners = tl.load(Order + chosen, is_filled, other=-1)
                    tl.store(Winners + (results + n) * k + slots, winners, inside & (slots < k))
                if pieces > 1:
                    tl.store(Listed + (results + n) * k + slots, -best, inside & (slots < k))
                best = tl.full((BLOCK_Q, SLOTS), float("inf"), ACC)
                chosen = tl.broadcast_to(slots + NO_PLACE, (BLOCK_Q, SLOTS))
                nan_seen = tl.zeros((BLOCK_Q, 1), ACC)
            place = stop


def _forward(
    batch: Batch, query: Tensor, shots: Tensor, labels: Tensor, slots: Tensor, out: Tensor,
    scale: float, metric: str, reduce: str, k: int, save: bool,
) -> Tensor | None:  # fmt: skip
    """Returns the winners or the statistics, if backward may follow."""
    Q, N = out.shape[-2:]
    S = shots.shape[-2]
    vectors = vectors_of(query, shots, metric)
    options = options_for(vectors.query, metric, screens=reduce != "logsumexp")
    if k > LONGEST_LIST_OF_A_WHOLE_TILE:
        options |= {"BLOCK_Q": 16}
    query_tiles = batch.size * cdiv(Q, options["BLOCK_Q"])
    programs_to_fill = cdiv(WARPS_TO_FILL_A_GPU, query_tiles * options["num_warps"])
    # A few large classes are each cut into pieces, which the kernel takes for classes.
    pieces = max(1, min(programs_to_fill, S // options["BLOCK_S"] // N)) if programs_to_fill > N // 4 else 1
    found = out
    if pieces > 1:
        labels = labels.clamp(min=-1) * pieces + torch.arange(S, device=out.device) * pieces // S
        found = out.new_empty(*out.shape[:-1], N * pieces)
        N *= pieces
    # On average a group should fill a tile of shots.
    group_size = cdiv(N, min(N, cdiv(S, options["BLOCK_S"]), 16 * programs_to_fill))
    grid = (query_tiles * cdiv(N, group_size),)
    inputs = (*vectors, labels, *sort_rows(labels, N))
    sizes = (scale, *batch.layout, Q, S, N, group_size)
    found.fill_(-math.inf)  # the kernels pass over a class with no shot
    save |= pieces > 1

    if reduce == "logsumexp":
        statistics = found.new_zeros(*found.shape, 2) if save else None
        _logsumexp[grid](*inputs, found, statistics, *sizes, **options)
        return statistics if statistics is None or pieces == 1 else _merge_logsumexp(found, statistics, out)
    winners = found.new_full((*found.shape, k), -1, dtype=torch.int64) if save else None
    listed = found.new_empty(*found.shape, k) if pieces > 1 else unused(out.device, out.dtype)
    _best[grid](*inputs, found, winners, listed, *sizes, pieces, k, max(4, triton.next_power_of_2(k)), **options)
    return winners if winners is None or pieces == 1 else _merge_best(found, listed, winners, out)


def _merge_logsumexp(of_pieces: Tensor, statistics: Tensor, out: Tensor) -> Tensor:
    """Fills `out`, and returns the statistics of the whole classes."""
    out.copy_(of_pieces.view(*out.shape, -1).logsumexp(-1))
    tops, totals = statistics.view(*out.shape, -1, 2).unbind(-1)
    tops = torch.where(totals == 0, -math.inf, tops)
    top = tops.amax(-1, keepdim=True)
    return torch.cat([top, (totals * (tops - top).exp()).sum(-1, keepdim=True)], -1)


def _merge_best(of_pieces: Tensor, listed: Tensor, winners: Tensor, out: Tensor) -> Tensor:
    """Fills `out`, and returns the whole classes' winners. The first row wins a tie, and an empty slot loses it."""
    k = winners.shape[-1]
    winners = winners.view(*out.shape, -1)
    scores = torch.where(winners >= 0, listed.view_as(winners), -math.inf)
    by_row = torch.where(winners >= 0, winners, torch.iinfo(torch.int64).max).argsort(-1)
    places = by_row.gather(-1, scores.gather(-1, by_row).argsort(dim=-1, descending=True, stable=True)[..., :k])
    winners = winners.gather(-1, places)
    totals = torch.where(winners >= 0, scores.gather(-1, places), 0).sum(-1)
    out.copy_(torch.where(winners[..., 0] >= 0, totals, -math.inf))
    out.masked_fill_(of_pieces.view(*out.shape, -1).isnan().any(-1), math.nan)
    return winners


class_scores = Launchers((2, 2, 1, 1), _forward, backward, saves=True)
