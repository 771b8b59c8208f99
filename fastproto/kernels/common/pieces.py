"""Cuts a long loop into pieces that run side by side, and merges what they find.

PyTorch does the merging. So a kernel needs no atomics, and a longer input needs no other binary.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

WARPS_TO_FILL_A_GPU = 2048  # about sixteen for each multiprocessor of an H100
LEAST_PIECES = 8  # a loop that is too short for this many does not repay the launches that merge them
LONGEST_SUM = 4096  # terms that a thread may add one after another within float32's share of the tolerance


class Pieces(NamedTuple):
    number: int
    length: int  # of each but the last


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def cut(length: int, warps: int, shortest: int, longest: int = LONGEST_SUM, least: int = LEAST_PIECES) -> Pieces:
    """Pieces of a loop that `warps` warps would run if it stayed whole. Their length is a multiple of `shortest`."""
    if length < least * shortest and length <= longest:
        return Pieces(1, length)
    wanted = max(WARPS_TO_FILL_A_GPU // warps, cdiv(length, longest))
    piece_length = cdiv(length, wanted * shortest) * shortest
    return Pieces(cdiv(length, piece_length), piece_length)


@functools.cache
def unused(device: torch.device, dtype: torch.dtype) -> Tensor:
    """An argument for a pointer that a launch will not follow. Passing None would compile a second binary."""
    return torch.empty(0, device=device, dtype=dtype)


def merge_softmax(means: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor]:
    """Merges the pieces of softmax-weighted means, and uses up `means`.

    Args:
        means: (batch, pieces, ..., D).
        statistics: (batch, pieces, ..., 2), the largest logit and the sum of exp(logit − largest). They are −inf and 0
            where nothing is kept.

    Returns:
        The same two, for one piece.
    """
    if means.shape[1] == 1:
        return means, statistics
    tops, totals = statistics.split(1, -1)
    top = tops.amax(1, keepdim=True)
    shares = totals * (tops - top.nan_to_num(neginf=0)).exp()
    total = shares.sum(1, keepdim=True)
    weights = shares / total.clamp(min=1)  # a total that is not 0 holds the largest logit's own term, which is 1
    return means.mul_(weights).sum(1, keepdim=True), torch.cat([top, total], -1)
