"""How `tl.dot` multiplies: float32 exactly, unless PyTorch allows TF32, and half precision on tensor cores."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HALVES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def precision(*data: Tensor, split: str) -> str:
    """For float32 operands that were computed from `data`. If that is in half precision, Triton cuts each operand
    into bfloat16 parts and multiplies those: "bf16x3" keeps 16 bits, and "bf16x6" all 24."""
    if all(x.dtype in _HALVES for x in data):
        return "ieee" if triton.knobs.runtime.interpret else split
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32" and not torch.version.hip
    return "tf32" if allowed and data[0].dtype != torch.float64 else "ieee"


def dot_options(*data: Tensor) -> dict[str, Any]:
    """IN is the type to load `data` as. The interpreter has no bfloat16 arithmetic."""
    dtype = data[0].dtype
    native = all(x.dtype == dtype for x in data) and not (dtype == torch.bfloat16 and triton.knobs.runtime.interpret)
    wide = tl.float64 if dtype == torch.float64 else tl.float32
    return {"IN": _HALVES.get(dtype, wide) if native else wide, "PRECISION": precision(*data, split="bf16x3")}


def masks_for_dot(x: Tensor, *masks: Tensor | None) -> list[Tensor | None]:
    """Triton cannot compile a float64 product whose operands depend on a load of narrower elements."""
    return [mask.long() if mask is not None and x.dtype == torch.float64 else mask for mask in masks]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a b, with a rounded to b's type. Left to itself, tl.dot would use TF32."""
    if b.dtype.primitive_bitwidth == 16:
        result = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    else:
        result = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)
    return result
