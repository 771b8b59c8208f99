"""Matrix products on tensor cores.

Half precision goes there as it is. A float32 number is the sum of three bfloat16 parts, and six products of such parts
give a float32 product all its digits; Triton calls that "bf16x6". TF32 is used only where PyTorch's switch allows it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.tiles import INTERPRETED

MATMUL_SWITCH = torch.backends.cuda.matmul
CONV_SWITCH = torch.backends.cudnn.conv  # type: ignore[attr-defined]


def precision(dtype: torch.dtype, switch: Any) -> str:
    """How `dot` is to multiply float32 operands that come from inputs of this dtype."""
    if dtype == torch.float64:
        return "ieee"
    allows_tf32 = dtype == torch.float32 and switch.fp32_precision == "tf32" and not torch.version.hip
    return "tf32" if allows_tf32 else "bf16x6"


def mask_for_dot(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Triton cannot compile a float64 product whose operands depend on a load of narrower elements."""
    return mask.long() if mask is not None and x.dtype == torch.float64 else mask


@triton.constexpr_function
def _is_interpreted() -> bool:
    return INTERPRETED


@triton.jit
def half_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a b, for operands in half precision."""
    if _is_interpreted():  # the interpreter has no bfloat16 arithmetic
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def split(x: tl.tensor) -> tl.tuple:
    """The leading bfloat16 part of float32 numbers, and the exact float32 rest."""
    part = x.to(tl.bfloat16)
    return part, x - part.to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a b. Where b is in half precision, a is rounded to its type, as FlashAttention rounds its weights."""
    if b.dtype.primitive_bitwidth == 16:
        result = half_dot(a.to(b.dtype), b, total)
    elif _is_interpreted():  # it knows no "bf16x6"
        result = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        result = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)
    return result


@triton.jit
def wide_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a b, with all the digits of a, which is float32 or wider. A bfloat16 b needs three products, not six."""
    if b.dtype == tl.bfloat16:
        high, rest = split(a)
        middle, low = split(rest)
        product = half_dot(low.to(tl.bfloat16), b, tl.zeros(total.shape, tl.float32))
        product = half_dot(middle, b, product)
        product = tl.where(product == product, product, 0)  # an infinite a leaves NaN in its lower parts
        result = total + half_dot(high, b, product)  # tensor cores truncate, so the long sum stays outside them
    else:
        result = dot(a, b.to(a.dtype), total, PRECISION)
    return result
