"""The host's side of a Triton launch: leading dimensions, strides, the grid, and sums over a broadcast.

Every output element belongs to one program, so there are no atomics. Where a sum would leave too few programs to
fill a GPU, it is cut into pieces that are written apart and then added.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

Operand = tuple[Tensor | None, int]  # a tensor, and how many of its dimensions are not leading ones

ENOUGH_PROGRAMS = 1024  # about eight for each multiprocessor of the largest GPUs
LEAST_STEPS = 8  # a shorter piece of a sum does not pay for the extra launch that adds the pieces


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def dot_precision(x: Tensor) -> str:
    """TF32 only where PyTorch's own switch allows it."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32" and not torch.version.hip
    return "tf32" if allowed and x.dtype != torch.float64 else "ieee"


def masks_for_dot(x: Tensor, *masks: Tensor | None) -> list[Tensor | None]:
    """Triton cannot compile a float64 product whose operands depend on a load of narrower elements."""
    return [mask.long() if mask is not None and x.dtype == torch.float64 else mask for mask in masks]


def _hidden(*values: int) -> tuple[int, ...]:
    """Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16. 2n + 3 is neither."""
    return tuple(2 * value + 3 for value in values)


def _describe(tensor: Tensor, rank: int, order: Sequence[int], piece_stride: int) -> tuple[Any, ...]:
    """What `tiles.view` reads. The last stride stays visible: knowing that it is 1 lets Triton coalesce."""
    shape, stride = tensor.shape, tensor.stride()
    leading = [stride[i - rank] if rank - i <= len(shape) and shape[i - rank] != 1 else 0 for i in order]
    last = stride[-1] if shape[-1] != 1 else 1
    return tensor, _hidden(piece_stride, *leading), _hidden(*shape[-rank:]), _hidden(*stride[-rank:-1], 0), last


def launch(
    kernel: Any,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    tiles: int,
    steps: int = 1,
    **constants: Any,
) -> None:
    """Calls `kernel(grid, *inputs, *outputs, ACC, **constants)` with `tiles` programs for each batch
    element of the outputs, unless they are all None.

    A program sums over the leading dimensions that the outputs lack, and over `steps` steps of its own.
    `tiles.work(grid)` gives it its share of both.
    """
    written = [(x, rank) for x, rank in outputs if x is not None]
    if not written:
        return
    given = [(x, rank) for x, rank in inputs if x is not None]
    batch = broadcast(given)
    output, rank = written[0]
    own = (1,) * (len(batch) + rank - output.dim()) + output.shape[:-rank]
    # Dimensions are counted from the end. The summed ones go last, so a program's batch elements are consecutive.
    order = sorted(range(-len(batch), 0), key=lambda i: own[i] != batch[i])
    programs = math.prod(own) * tiles
    repeats = math.prod(batch) // math.prod(own)
    wanted = max(1, min(ENOUGH_PROGRAMS // programs, repeats * steps // LEAST_STEPS)) if len(written) == 1 else 1
    repeat_pieces = min(wanted, repeats)
    step_pieces = min(wanted // repeat_pieces, steps)
    pieces = repeat_pieces * step_pieces

    wide = any(x.dtype == torch.float64 for x, _ in given)
    staged = (
        output.new_empty(pieces, *output.shape, dtype=output.dtype if wide else torch.float32) if pieces > 1 else None
    )
    operands = [None if x is None else _describe(x, rank, order, 0) for x, rank in inputs]
    for x, rank in outputs:
        target = x if x is None or staged is None else staged[0]
        operands.append(None if target is None else _describe(target, rank, order, output.numel()))
    grid = _hidden(pieces, *(batch[i] for i in order)), _hidden(tiles, math.prod(own), repeats, steps, step_pieces)
    kernel[(programs * pieces,)](grid, *operands, ACC=tl.float64 if wide else tl.float32, **constants)
    if staged is not None:
        output.copy_(staged.sum(0))


def broadcast(operands: Sequence[Operand]) -> tuple[int, ...]:
    """The leading dimensions of a call."""
    shapes = [x.shape[:-rank] for x, rank in operands if x is not None]
    return tuple(max(s[i] for s in shapes if len(s) >= -i) for i in range(-max(map(len, shapes)), 0))
