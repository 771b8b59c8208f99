"""A list of each query's lowest costs so far, with their places. It is held in registers, and is not sorted."""

import triton
import triton.language as tl

LONGEST_LIST_OF_A_WHOLE_TILE = 32
NO_PLACE = tl.constexpr(1 << 30)  # an empty slot's place lies beyond it; a program sees fewer shots


@triton.jit
def rank(costs: tl.tensor) -> tl.tensor:
    """What costs are ordered by: NaN comes first."""
    return tl.where(costs != costs, float("-inf"), costs)


@triton.jit
def worst_entry(best: tl.tensor, places: tl.tensor, in_use: tl.tensor) -> tl.tuple:
    """The rank and the place of the entry that a better one would replace. Of equal ones, it has the last place."""
    worst = tl.max(tl.where(in_use, rank(best), float("-inf")), 1, keep_dims=True)
    return worst, tl.max(tl.where(in_use & (rank(best) == worst), places, -1), 1, keep_dims=True)


@triton.jit
def most_promising(costs: tl.tensor, places: tl.tensor, is_own: tl.tensor) -> tl.tuple:
    """Each query's lowest cost in the class, and its first place, or NO_PLACE. NaN marks a shot that is dealt with."""
    lowest = tl.min(tl.where(is_own & (costs == costs), costs, float("inf")), 1, keep_dims=True)
    return lowest, tl.min(tl.where(is_own & (costs == lowest), places, NO_PLACE), 1, keep_dims=True)


@triton.jit
def is_ahead(cost: tl.tensor, place: tl.tensor, worst: tl.tensor, worst_place: tl.tensor) -> tl.tensor:
    """Whether there is a shot at this place, and it beats the list's worst entry."""
    return ((cost < worst) | ((cost == worst) & (place < worst_place))) & (place < NO_PLACE)
