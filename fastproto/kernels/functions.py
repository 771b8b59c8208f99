"""Arithmetic that kernels share, in plain Triton: the same code runs on NVIDIA, on AMD and in the interpreter."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        # (e − 1) y / log e is exp(y) − 1 without its cancellation near 0 (Kahan).
        y = tl.where(tl.abs(x) > 20, -40, -2 * tl.abs(x))
        e = tl.exp(y)
        expm1 = tl.where(e == 1, y, (e - 1) * y / tl.log(tl.where(e == 1, 2, e)))
        result = tl.where(x < 0, expm1, -expm1) / (expm1 + 2)
    else:
        # The rational function of csrc/cpu/vec_math.h.
        x = tl.clamp(x, -8.7, 8.7, propagate_nan=tl.PropagateNan.ALL)
        u = x * x
        p = (((u + 1510.60193) * u + 253189.359) * u + 9642230.0) * u + 71954424.0
        q = (((u + 415.635742) * u + 32470.1309) * u + 584424.375) * u + 1250539.25
        result = 0.0173796024 * x * (p / q)
    return result


@triton.jit
def tanh_slope(x: tl.tensor) -> tl.tensor:
    """Exactly 0 where tanh rounds to 1."""
    e = tl.exp(-2 * tl.abs(x))
    return tl.where(tl.abs(x) > (19 if x.dtype == tl.float64 else 10), 0, 4 * e / ((1 + e) * (1 + e)))


@triton.jit
def softmax_step(top: tl.tensor, logits: tl.tensor, keep: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """One block of a running softmax: the new maximum, the factor for what is summed so far, and the block's
    weights before division. The first `top` is −inf."""
    logits = tl.where(keep, logits, float("-inf"))
    higher = tl.maximum(top, tl.max(logits, AXIS, keep_dims=True))
    shift = tl.where(higher == float("-inf"), 0, higher)
    return higher, tl.exp(top - shift), tl.exp(logits - shift)


@triton.jit
def maximum_step(
    top: tl.tensor, winner: tl.tensor, values: tl.tensor, t: tl.tensor, keep: tl.tensor, T: tl.tensor
) -> tl.tuple:
    """One block of tokens t of a running maximum, a row each. It starts from −inf, with the winner T."""
    wins = keep & ((values > top) | (winner == T) | ((values != values) & (top == top)))
    return tl.where(wins, values, top), tl.where(wins, t, winner)


@triton.jit
def first_maximum(top: tl.tensor, winner: tl.tensor, T: tl.tensor) -> tl.tuple:
    """Ends a running maximum: its value, or NaN, and the first token that reached it, or T."""
    # tl.max passes over NaN.
    has_nan = tl.max((top != top).to(tl.int32), 0, keep_dims=True) > 0
    highest = tl.where(has_nan, float("nan"), tl.max(tl.where(top == top, top, float("-inf")), 0, keep_dims=True))
    return highest, tl.min(tl.where((top == highest) | (top != top), winner, T), 0, keep_dims=True)
