"""Functions of numbers that several kernels use. The same code runs on NVIDIA, on AMD and in the interpreter."""

import triton
import triton.language as tl
from triton.language import target_info

from fastproto.kernels.tiles import INTERPRETED


@triton.constexpr_function
def _is_nvidia() -> bool:
    return not INTERPRETED and target_info.is_cuda()


@triton.jit
def widen(x: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    """x.to(ACC). Two bfloat16 numbers in a register take two instructions this way, and Triton spends three."""
    if _is_nvidia() and x.dtype == tl.bfloat16:
        unpack: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        result = tl.inline_asm_elementwise(unpack, "=&r,=r,r", [x], tl.float32, True, 2).to(ACC)
    else:
        result = x.to(ACC)
    return result


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for a normal x. NVIDIA's division guards against subnormal results, at seven more instructions."""
    if _is_nvidia() and x.dtype == tl.float32:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        # (e − 1) y / log e is exp(y) − 1 without its cancellation near 0 (Kahan).
        y = tl.where(tl.abs(x) > 20, -40, -2 * tl.abs(x))
        e = tl.exp(y)
        expm1 = tl.where(e == 1, y, (e - 1) * y / tl.log(tl.where(e == 1, 2, e)))
        result = tl.where(x < 0, expm1, -expm1) / (expm1 + 2)
    else:
        # The rational function of csrc/cpu/simd/vec_math.h.
        x = tl.clamp(x, -8.7, 8.7, propagate_nan=tl.PropagateNan.ALL)
        u = x * x
        p = (((u + 1510.60193) * u + 253189.359) * u + 9642230.0) * u + 71954424.0
        q = (((u + 415.635742) * u + 32470.1309) * u + 584424.375) * u + 1250539.25
        result = 0.0173796024 * x * (p * reciprocal(q))
    return result


@triton.jit
def tanh_slope(x: tl.tensor) -> tl.tensor:
    """4e / (1 + e)² with e = exp(−2|x|). Unlike 1 − tanh², it keeps its digits where tanh is near 1."""
    e = tl.exp2(tl.abs(x) * -2.8853900817779268)  # the factor is −2 / log 2
    half_sum = 0.5 * e + 0.5
    return e * reciprocal(half_sum * half_sum)


@triton.jit
def softmax_shift(top: tl.tensor) -> tl.tensor:
    """What a softmax subtracts from its logits: their maximum, or 0 where all of them are masked to −inf."""
    return tl.where(top == float("-inf"), 0, top)


@triton.jit
def inverse_or_zero(total: tl.tensor) -> tl.tensor:
    """One over a softmax's denominator, or 0 where nothing was kept."""
    return tl.where(total == 0, 0, 1 / tl.where(total == 0, 1, total))
