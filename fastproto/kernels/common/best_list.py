"""A list of each query's lowest costs so far, with their places. It is held in registers, and is not sorted."""

import triton
import triton.language as tl


@triton.jit
def rank(costs: tl.tensor) -> tl.tensor:
    """What costs are ordered by: NaN comes first."""
    return tl.where(costs != costs, float("-inf"), costs)


@triton.jit
def worst_entry(best: tl.tensor, places: tl.tensor, in_use: tl.tensor) -> tl.tuple:
    """The rank and the place of the entry that a better one would replace. Of equal ones, it has the last place."""
    worst = tl.max(tl.where(in_use, rank(best), float("-inf")), 1, keep_dims=True)
    return worst, tl.max(tl.where(in_use & (rank(best) == worst), places, -1), 1, keep_dims=True)
