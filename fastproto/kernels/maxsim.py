"""Over a query's kept tokens, the sum of each one's k best similarities to a class's kept tokens.

A program owns one class and a few whole queries, whose tokens share its tiles. It reads the class's kept tokens alone,
and passes over a tile in which no query token is kept. Backward gathers the winning pairs.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.chosen_pairs import pair_gradients
from fastproto.kernels.class_scores_backward import as_compared, undo_normalising
from fastproto.kernels.class_similarity import options_for, tile_of_scores, vectors_of
from fastproto.kernels.common.batch import LAYOUT, Batch, Launchers, workspace
from fastproto.kernels.common.best_list import (
    LONGEST_LIST_OF_A_WHOLE_TILE,
    NO_PLACE,
    is_ahead,
    most_promising,
    worst_entry,
)
from fastproto.kernels.common.indexing import divide, element_of, kept
from fastproto.kernels.common.pieces import cdiv, unused
from fastproto.kernels.common.products import mask_for_dot

_MOST_QUERIES = 8  # of one program
_ROOM_FOR_A_WINNER = 16  # in numbers of float32, with its weight and what sorting takes
_SIZES = [*LAYOUT, "QueryLengths", "ShotLengths", "QueryMask", "Order", "Counts", "Out", "Winners"]
_SIZES += ["Q", "Tq", "N", "Ts", "first", "count", "group_size", "k", "saves"]


@triton.constexpr_function
def _input(name: str) -> int:
    return {"query_mask": 2, "support_mask": 3}[name]


@triton.jit
def _with_lowest(
    best: tl.tensor, chosen: tl.tensor, costs: tl.tensor, places: tl.tensor, is_own: tl.tensor, keep: tl.tensor,
    k: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Each kept token's list of its k lowest costs and their places, after one more tile."""
    lowest, taken = most_promising(costs, places, is_own)
    if best.shape[1] == 1:
        enters = (lowest < best) | (chosen == NO_PLACE)
        best = tl.where(enters, lowest, best)
        chosen = tl.where(enters, taken, chosen)
    else:
        in_use = tl.arange(0, best.shape[1])[None, :] < k
        worst, worst_place = worst_entry(best, chosen, in_use)
        wanted = keep & is_ahead(lowest, taken, worst, worst_place)
        while tl.max(wanted.to(tl.int32)) > 0:
            replaced = wanted & (chosen == worst_place)
            best = tl.where(replaced, lowest, best)
            chosen = tl.where(replaced, taken, chosen)
            worst, worst_place = worst_entry(best, chosen, in_use)
            costs = tl.where(places == taken, float("nan"), costs)
            lowest, taken = most_promising(costs, places, is_own)
            wanted = keep & is_ahead(lowest, taken, worst, worst_place)
    return best, chosen


@triton.jit(do_not_specialize=_SIZES)
def _sums(
    Query: tl.tensor, Shots: tl.tensor, QueryLengths: tl.tensor, ShotLengths: tl.tensor, QueryMask: tl.tensor,
    Order: tl.tensor, Counts: tl.tensor, Out: tl.tensor, Winners: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    varies: tl.tensor, Q: tl.tensor, Tq: tl.tensor, N: tl.tensor, Ts: tl.tensor, first: tl.tensor, count: tl.tensor,
    group_size: tl.tensor, k: tl.tensor, saves: tl.tensor, SLOTS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    METRIC: tl.constexpr, PRECISION: tl.constexpr, ACC: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Out, (count, N), gets the sums of the queries from `first` on, and Winners, (count · Tq, N, k), their rows.

    Order lists each class's kept tokens first, and Counts says how many they are. Costs are negated scores.
    """
    rest, group = divide(tl.program_id(0), tl.cdiv(count, group_size))
    number, n = divide(rest, N)
    batch = (number, middle, inner, varies)
    length = Ts
    if Order is not None:
        Order += (element_of(batch, _input("support_mask")) * N + n) * Ts
        length = tl.load(Counts + element_of(batch, _input("support_mask")) * N + n).to(tl.int32)
    if QueryMask is not None:
        QueryMask += (element_of(batch, _input("query_mask")) * Q + first) * Tq
    queries = group * group_size + tl.arange(0, GROUP)[None, :]
    stop = tl.minimum(count, (group + 1) * group_size)
    slots = tl.arange(0, SLOTS)[None, :]

    totals = tl.zeros((1, GROUP), ACC)
    for token in range(group * group_size * Tq, stop * Tq, BLOCK_Q):
        tokens = token + tl.arange(0, BLOCK_Q)[:, None]
        keep = kept(QueryMask, tokens, tokens < stop * Tq)
        best = tl.full((BLOCK_Q, SLOTS), float("inf"), ACC)
        chosen = tl.broadcast_to(slots + NO_PLACE, (BLOCK_Q, SLOTS))
        nan_seen = tl.zeros((BLOCK_Q, 1), ACC)  # NaN is kept out of the list
        for place in tl.range(0, length * tl.max(keep.to(tl.int32)), BLOCK_S, disable_licm=True):
            rows = tl.minimum(place + tl.arange(0, BLOCK_S), length - 1)
            if Order is not None:
                rows = tl.load(Order + rows)
            costs = tile_of_scores(
                (Query, Shots, QueryLengths, ShotLengths), batch, first * Tq + token, n.to(tl.int64) * Ts + rows,
                Q * Tq, N * Ts, tl.full((), -1, ACC), D, METRIC, PRECISION, ACC, BLOCK_Q, BLOCK_D,
            )  # fmt: skip
            places = place + tl.arange(0, BLOCK_S)[None, :]
            nan_seen += tl.sum(tl.where(costs != costs, costs, 0), 1, keep_dims=True)
            best, chosen = _with_lowest(best, chosen, costs, places, places < length, keep, k)
        is_filled = keep & (chosen < NO_PLACE)
        of_tokens = nan_seen - tl.sum(tl.where(is_filled, best, 0), 1, keep_dims=True)
        is_own = keep & (tokens >= queries * Tq) & (tokens < (queries + 1) * Tq)
        totals += tl.sum(tl.where(is_own, of_tokens, 0), 0, keep_dims=True)
        if saves != 0:
            positions = chosen if Order is None else tl.load(Order + chosen, is_filled, other=0)
            listed = ((number.to(tl.int64) * count * Tq + tokens) * N + n) * k + slots
            winners = tl.where(is_filled, n.to(tl.int64) * Ts + positions, -1)
            tl.store(Winners + listed, winners, (tokens < stop * Tq) & (slots < k))
    Out += (number.to(tl.int64) * count + queries) * N + n
    tl.store(Out, tl.where(length > 0, totals, float("-inf")), queries < stop)


class _Search:
    """What every launch for one call shares."""

    def __init__(
        self, batch: Batch, query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None,
        k: int, metric: str,
    ) -> None:  # fmt: skip
        self.batch = batch
        self.sizes = (*query.shape[-3:-1], *support.shape[-3:-1])
        self.k = k
        self.vectors = vectors_of(query.flatten(-3, -2), support.flatten(-3, -2), metric)
        self.masks = [mask_for_dot(query_mask, query), None, None]
        if support_mask is not None:
            keep = support_mask.bool()
            self.masks[1:] = keep.argsort(dim=-1, descending=True, stable=True), keep.sum(-1)
        self.options = options_for(self.vectors.query, metric, screens=False)
        if k > LONGEST_LIST_OF_A_WHOLE_TILE:
            self.options |= {"BLOCK_Q": min(16, self.options["BLOCK_Q"])}

    def run(self, out: Tensor, first: int, saves: bool) -> Tensor:
        """Fills `out` for the queries from `first` on. It may save their winners, (..., queries · Tq, N · k)."""
        _, Tq, N, _ = self.sizes
        count = out.shape[-2]
        winners = unused(out.device, torch.int64)
        if saves:
            winners = out.new_empty(*self.batch.shape, count * Tq, N * self.k, dtype=torch.int64)
        group_size = max(1, min(_MOST_QUERIES, self.options["BLOCK_Q"] // Tq))
        slots = 1 if self.k == 1 else max(4, triton.next_power_of_2(self.k))
        _sums[(self.batch.size * N * cdiv(count, group_size),)](
            *self.vectors, *self.masks, out, winners, *self.batch.layout, *self.sizes, first, count, group_size, self.k,
            int(saves), slots, _MOST_QUERIES, **self.options,
        )  # fmt: skip
        return winners


def _forward(
    batch: Batch, query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None, slots: Tensor,
    out: Tensor, metric: str, save: bool,
) -> list[Tensor]:  # fmt: skip
    """Returns a list with the winners, or an empty one if they would be larger than the inputs."""
    k = slots.shape[-1]
    saves = save and 8 * out.numel() * query.shape[-2] * k <= query.nbytes + support.nbytes
    winners = _Search(batch, query, support, query_mask, support_mask, k, metric).run(out, 0, saves)
    return [winners] if saves else []


def _backward(
    batch: Batch, needs: Sequence[bool], query: Tensor, support: Tensor, query_mask: Tensor | None,
    support_mask: Tensor | None, slots: Tensor, grad: Tensor, metric: str, saved: list[Tensor],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """Winners that were not saved are found again, for a chunk of the queries at a time."""
    Q, Tq = query.shape[-3:-1]
    N = grad.shape[-1]
    k = slots.shape[-1]
    search = _Search(batch, query, support, query_mask, support_mask, k, metric)
    tokens, shots = as_compared(search.vectors)
    step = Q if saved else max(1, workspace(grad.device) // (_ROOM_FOR_A_WINNER * batch.size * Tq * N * k))
    of_queries = []
    grad_shots = None
    for first in range(0, Q, step):
        some = grad[..., first : first + step, :]
        winners = saved[0] if saved else search.run(some.new_empty(some.shape), first, saves=True)
        weights = (-some if metric == "sqdist" else some)[..., None, :, None].expand(*some.shape[:-1], Tq, N, k)
        for_queries, for_shots, _ = pair_gradients(
            batch, [*needs[:2], False], tokens[..., first * Tq : (first + step) * Tq, :].contiguous(), shots, None,
            torch.where(winners >= 0, weights.reshape(winners.shape), 0), winners, metric != "sqdist", has_gaps=True,
        )  # fmt: skip
        of_queries += [] if for_queries is None else [for_queries]
        grad_shots = for_shots if grad_shots is None or for_shots is None else grad_shots.add_(for_shots)
    grad_tokens = torch.cat(of_queries, -2) if len(of_queries) > 1 else next(iter(of_queries), None)
    undo_normalising(grad_tokens, tokens, search.vectors.query_lengths)
    undo_normalising(grad_shots, shots, search.vectors.shot_lengths)
    grad_query = _by_sentence(grad_tokens, query, query_mask)
    return grad_query, _by_sentence(grad_shots, support, support_mask), None, None, None


def _by_sentence(gradient: Tensor | None, x: Tensor, mask: Tensor | None) -> Tensor | None:
    """The gradient of all tokens in the shape of `x`, with zeros under the mask."""
    if gradient is None:
        return None
    gradient = gradient.unflatten(-2, x.shape[-3:-1])
    return gradient if mask is None else gradient.masked_fill_(~mask.bool().unsqueeze(-1), 0)


maxsim = Launchers((3, 3, 2, 2, 1), _forward, _backward, saves=True)
