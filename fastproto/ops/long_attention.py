"""Shares the cross-attention of a few long pairs among the CPU's threads, which otherwise take a pair each.

Both sequences are cut into pieces, and a thread takes one piece of each. A token's softmax runs over all pieces of the
other sequence, so each gives its largest score and its sum of exponentials, and those are merged afterwards.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.backends import cpp

_LEAST_TOKENS = 128  # in a piece
_LEAST_PRODUCTS = 1 << 23  # of two numbers, in the scores of a pair of pieces
_COST_OF_A_TOKEN = 32  # packing and merging it takes about as long as so many of its scores
_MOST_PACKED = 1 << 21  # as in cross_attention_forward.h

Grid = tuple[int, int]  # into how many pieces the query and the support are cut
UNCUT = (1, 1)


def grid_for(query_shape: torch.Size, Ts: int) -> Grid:
    """The grid that leaves each thread the least work."""
    *leading, Tq, D = query_shape
    pieces = min(-(-torch.get_num_threads() // math.prod(leading)), Tq * Ts * D // _LEAST_PRODUCTS)
    if pieces < 2:
        return UNCUT
    most_rows, most_columns = (max(1, T // _LEAST_TOKENS) for T in (Tq, Ts))
    grids = [(rows, min(pieces // rows, most_columns)) for rows in range(1, min(pieces, most_rows) + 1)]
    return min(grids, key=lambda grid: (Tq / grid[0] + _COST_OF_A_TOKEN) * (Ts / grid[1] + _COST_OF_A_TOKEN))


def can_share_forward(grid: Grid, query: Tensor, support: Tensor) -> bool:
    """A thread holds the results of each piece that has to be merged, so those must be of a bounded size."""
    if grid == UNCUT:
        return False
    merged = [x.shape[-2] // own for x, own, other in zip((query, support), grid, grid[::-1], strict=True) if other > 1]
    return max(merged) * query.shape[-1] <= _MOST_PACKED


class _Group(NamedTuple):
    """Pieces of one length, of the query (side 0) or of the support (side 1)."""

    side: int
    tokens: slice
    numbers: slice

    def cut(self, x: Tensor, dim: int) -> Tensor:
        """Splits the tokens, in dimension `dim` from the end, into pieces."""
        part = x.narrow(dim, self.tokens.start, self.tokens.stop - self.tokens.start)
        return part.unflatten(dim, (self.numbers.stop - self.numbers.start, -1))

    def shared(self, x: Tensor | None, dim: int) -> Tensor | None:
        """An input with two more leading dimensions: the query's pieces, and the support's."""
        return None if x is None else self.cut(x, dim).unsqueeze(dim - 1 - self.side)

    def own(self, x: Tensor, other: "_Group") -> Tensor:
        """The same for an output (..., pieces of the other side, T, C)."""
        pieces = self.cut(x[..., other.numbers, :, :], -2)
        return pieces if self.side else pieces.transpose(-3, -4)


def _groups(side: int, length: int, pieces: int) -> list[_Group]:
    """The equal pieces, and any tokens that are left over as one more."""
    end = length - length % pieces
    groups = [_Group(side, slice(0, end), slice(0, pieces))]
    return groups if end == length else [*groups, _Group(side, slice(end, length), slice(pieces, pieces + 1))]


class _Pieces:
    """The cut of one call. `results` are the op's outputs or their gradients, which have every leading dimension."""

    def __init__(self, results: Sequence[Tensor], grid: Grid) -> None:
        self.results = results
        self.groups = [_groups(side, results[side].shape[-2], grid[side]) for side in (0, 1)]

    def parts(self, side: int) -> int:
        """How many results each token of this side gets."""
        return self.groups[1 - side][-1].numbers.stop

    def room(self, side: int, width: int) -> Tensor:
        """For `width` numbers from each token of this side and each piece of the other."""
        result = self.results[side]
        dtype = torch.promote_types(result.dtype, torch.float32)
        return result.new_empty(*result.shape[:-2], self.parts(side), result.shape[-2], width, dtype=dtype)

    def launches(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[tuple[list[Any], list[Tensor]]]:
        """Operands come in twos, the query's first. The second two inputs are masks."""
        for pair in product(*self.groups):
            yield (
                [pair[i % 2].shared(x, -1 if i in (2, 3) else -2) for i, x in enumerate(inputs)],
                [pair[i % 2].own(x, pair[1 - i % 2]) for i, x in enumerate(outputs)],
            )


def forward(inputs: Sequence[Any], outputs: Sequence[Tensor], scale: float, grid: Grid) -> None:
    pieces = _Pieces(outputs, grid)
    parts = [pieces.room(i, y.shape[-1]) if pieces.parts(i) > 1 else y.unsqueeze(-3) for i, y in enumerate(outputs)]
    softmaxes = [pieces.room(side, 2) for side in (0, 1)]
    with torch.no_grad():
        for cut_inputs, (*cut_parts, of_query, of_support) in pieces.launches(inputs, [*parts, *softmaxes]):
            cpp.launch("cross_attention.piece", [*cut_inputs, *cut_parts, of_query.mT, of_support.mT], scale)
    for side in (0, 1):
        if pieces.parts(side) > 1:
            cpp.launch("merge_attention", (parts[side], softmaxes[side].mT, outputs[side]))


def _merged(statistics: Tensor) -> Tensor:
    """From (..., pieces, T, 3) to (..., 3, T)."""
    if statistics.shape[-3] == 1:
        return statistics[..., 0, :, :].mT
    tops, totals, means = statistics.movedim(-1, 0).contiguous()
    limits = torch.finfo(tops.dtype)
    top = tops.amax(-2, keepdim=True).clamp(min=limits.min)
    totals = totals * (tops - top).exp()
    total = totals.sum(-2, keepdim=True)
    shares = totals.double()  # an error in the mean is magnified where the scores' gradient cancels
    mean = (shares * means).sum(-2, keepdim=True) / shares.sum(-2, keepdim=True).clamp(min=limits.tiny)
    return torch.cat([top, total, mean.to(top.dtype)], -2)


def backward(
    inputs: Sequence[Any], grads: Sequence[Tensor], results: Sequence[Tensor | None], scale: float, grid: Grid
) -> None:
    """A token's statistics are its largest score, its total, and the weighted mean of its weights' gradients."""
    pieces = _Pieces(grads, grid)
    statistics = [pieces.room(side, 3) for side in (0, 1)]
    with torch.no_grad():
        for cut_inputs, outputs in pieces.launches([*inputs, *grads], statistics):
            cpp.launch("cross_attention.statistics", [*cut_inputs, *(x.mT for x in outputs)], scale)
        cpp.launch("cross_attention.gradients", [*inputs, *grads, *map(_merged, statistics), *results], scale)
