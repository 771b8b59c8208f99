"""For the kernels that look for the nearest vectors: lower bounds of a tile's distances, and single exact ones."""

import triton
import triton.language as tl

from fastproto.kernels.common.indexing import load_columns
from fastproto.kernels.common.products import half_dot, split
from fastproto.kernels.weighted_sqdist import SUMS, add_sums, add_term


@triton.jit
def _rough_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a bᵀ from two bfloat16 parts of each. Every term is right to 3 · 2⁻¹⁴ of its size."""
    a_high, a_low = split(a)
    b_high, b_low = split(b)
    total = half_dot(a_low.to(tl.bfloat16), tl.trans(b_high), total)
    total = half_dot(a_high, tl.trans(b_low.to(tl.bfloat16)), total)
    return half_dot(a_high, tl.trans(b_high), total)


@triton.jit
def lower_bounds(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, Centre: tl.tensor,
    D: tl.constexpr, ACC: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Σ z x² − 2 Σ z x y + Σ z y² for the centred query x and prototype y, less a margin for every rounding.

    The sizes of the terms that go through tensor cores add up to at most 2 S, where S = Σ |z| (x² + y²). Their bfloat16
    parts lose under 2⁻¹¹ S, and their 6 D truncating additions under 24 D · 2⁻²⁴ S. The centring, the other sums and
    the exact distance itself lose under (8 D + 512) · 2⁻²⁴ S. Lowering each z by MARGIN |z| subtracts MARGIN · S.
    """
    MARGIN: tl.constexpr = 2.0**-11 + (32 * D + 512) * 2.0**-24
    TINY: tl.constexpr = 2.0**-100  # more than any one operation loses by underflow
    HUGE: tl.constexpr = 1e30  # beyond this, the exact sum may overflow where the bound did not
    total = tl.zeros((Query.shape[0], Prototypes.shape[0]), tl.float32)
    query_terms = tl.zeros((Query.shape[0], BLOCK_D), tl.float32)
    class_terms = tl.zeros((Prototypes.shape[0], BLOCK_D), tl.float32)
    for d in range(0, D, BLOCK_D):
        centre = load_columns(Centre, d, D, BLOCK_D).to(ACC)
        x = (load_columns(Query, d, D, BLOCK_D).to(ACC) - centre).to(tl.float32)
        y = (load_columns(Prototypes, d, D, BLOCK_D).to(ACC) - centre).to(tl.float32)
        if Scores is None:
            total = _rough_dot(x, y, total)
            query_terms += x * x
            class_terms += y * y
        else:
            z = load_columns(Scores, d, D, BLOCK_D).to(tl.float32)
            slack = MARGIN * tl.abs(z) + TINY
            total = _rough_dot(x, z * y, total)
            total = _rough_dot(-0.5 * x * x, z - slack, total)
            class_terms += (z - slack) * y * y - slack * 2.0**-80
    if Scores is None:
        squares = (1 - MARGIN) * (tl.sum(query_terms, 1)[:, None] + tl.sum(class_terms, 1)[None, :])
    else:
        squares = tl.sum(class_terms, 1)[None, :]
    bounds = squares - 2 * total - D * TINY
    return tl.where(tl.abs(bounds) < HUGE, bounds, float("-inf"))


@triton.jit
def exact_distances(
    Query: tl.tensor, Prototypes: tl.tensor, Scores: tl.tensor, wanted: tl.tensor, D: tl.constexpr, ACC: tl.constexpr
) -> tl.tensor:
    """From each query to one class of its own."""
    sums = tl.zeros((Query.shape[0], SUMS), ACC)
    for d in tl.range(0, D, SUMS, loop_unroll_factor=2):
        query = load_columns(Query, d, D, SUMS, wanted).to(ACC)
        prototypes = load_columns(Prototypes, d, D, SUMS, wanted).to(ACC)
        scores = None if Scores is None else load_columns(Scores, d, D, SUMS, wanted).to(ACC)
        sums = add_term(sums, query, prototypes, scores)
    return add_sums(sums)
