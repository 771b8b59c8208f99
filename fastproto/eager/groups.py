"""Reductions of the rows (S, R) within groups, with shapes that do not depend on how the rows are grouped."""

import math

import torch
from torch import Tensor

_LEAST_TERMS = 64  # that a group takes on average in one piece of a long sum
_LARGEST_TILE = 32


def flat_groups(labels: Tensor, batch: torch.Size, classes: int) -> Tensor:
    """Labels (..., S) → one group for each row of the flattened batch.

    Each element has N + 1 groups, and its dropped rows go to the first. A label that is too large would join the next
    element's rows. The op has refused such a label on a CPU, and here it fails a device's assertion.
    """
    groups = labels.clamp(min=-1).add_(1)
    if batch.numel() == 1:
        return groups.flatten()
    numbers = torch.arange(batch.numel() * (classes + 1), device=labels.device).view(*batch, classes + 1)
    return numbers.gather(-1, groups.expand(*batch, -1)).flatten()


def sums_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """(S, R), (S) → (count, R). A long sum is taken in pieces, so that it keeps its digits."""
    S, R = values.shape
    pieces = S // (_LEAST_TERMS * count)
    if pieces < 2:
        return values.new_zeros(count, R).index_add_(0, groups, values)
    piece_of_row = torch.arange(S, device=groups.device) // math.ceil(S / pieces)
    sums = values.new_zeros(pieces * count, R).index_add_(0, groups.add(piece_of_row, alpha=count), values)
    return sums.view(pieces, count, R).sum(0)


def maxima_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """(S, R), (S) → (count, R), with −inf for a group without rows."""
    index = groups.unsqueeze(-1).expand(values.shape)
    return values.new_full((count, values.shape[-1]), -math.inf).scatter_reduce_(0, index, values, "amax")


def first_maxima_by_group(keys: Tensor, groups: Tensor, count: int) -> Tensor:
    """The first row that has each group's largest key, (count, R), or −1 if it has none above −inf. No key is NaN."""
    S = len(keys)
    tops = maxima_by_group(keys, groups, count)
    countdown = torch.arange(S, 0, -1, device=keys.device).unsqueeze(-1)
    if S <= 1 << 24:  # floats count exactly this far, and PyTorch reduces them faster
        countdown = countdown.to(keys.dtype)
    ranks = (keys == tops.index_select(0, groups)) * countdown
    best = ranks.new_zeros(tops.shape).scatter_reduce_(0, groups.unsqueeze(-1).expand(keys.shape), ranks, "amax")
    return (S - best.long()).masked_fill_(tops == -math.inf, -1)


def _can_read_freely(x: Tensor) -> bool:
    """Reading a value would wait for any other device."""
    return x.is_cpu


class Tiles:
    """The rows of each group, in their order, padded to whole tiles of one size.

    A reduction within the tiles is dense, and so fast. Only its far smaller result has to be scattered to the groups.

    Args:
        groups: (S), from `flat_groups`.
        count: the number of groups.
    """

    def __init__(self, groups: Tensor, count: int) -> None:
        S = len(groups)
        size = max(1, min(_LARGEST_TILE, S // count))
        sorted_groups, order = groups.sort(stable=True)
        bounds = torch.searchsorted(sorted_groups, torch.arange(count + 1, device=groups.device))
        self.counts = bounds.diff()  # of each group's rows
        tile_counts = (self.counts + (size - 1)) // size
        ends = tile_counts.cumsum(0)
        most_tiles = int(ends[-1]) if _can_read_freely(ends) else S // size + min(count, S)  # spare ones are padding
        tiles = torch.arange(most_tiles, device=groups.device)
        self.groups = torch.searchsorted(ends, tiles, right=True).clamp_(max=count - 1)  # of each tile
        starts = bounds[self.groups] + size * (tiles - (ends - tile_counts)[self.groups])
        places = starts.unsqueeze(-1) + torch.arange(size, device=groups.device)
        is_row = places < bounds[self.groups + 1].unsqueeze(-1)
        self.rows = order[places.clamp_(max=S - 1)].where(is_row, S)  # (tiles, size); padding is the row after the last

    def of(self, values: Tensor) -> Tensor:
        """(S + 1, R), whose last row is the padding → (tiles, size, R)."""
        return values.index_select(0, self.rows.flatten()).view(*self.rows.shape, -1)
