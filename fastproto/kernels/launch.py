"""The host's side of a Triton launch: leading dimensions, strides, the grid, and sums over a broadcast.

Every output element belongs to one program, so there are no atomics. Where a sum would leave too few programs to
fill a GPU, it is cut into pieces that are written apart and then added.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

Operand = tuple[Tensor | None, int]  # a tensor, and how many of its dimensions are not leading ones
Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # its shape, its strides, and that number

MOST_PROGRAMS = 1 << 22  # of one launch: AMD counts a grid's threads in 32 bits
ENOUGH_PROGRAMS = 1024  # about eight for each multiprocessor of the largest GPUs
LEAST_STEPS = 8  # a shorter piece of a sum does not pay for the extra launch that adds the pieces


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def shots_of(x: Tensor | None) -> Operand:
    """(..., N, K, D) as one list of shots, which spares the kernel a division an element. A dense x is not copied."""
    return None if x is None else x.flatten(-3, -2), 2


def roomy(warps: int) -> dict[str, int]:
    """Options for a kernel with large tiles. Unless it is told a limit, NVIDIA's assembler spills to gain occupancy."""
    if torch.version.hip:  # its warps are twice as wide
        return {"num_warps": min(warps, 4), "num_stages": 1}
    return {"num_warps": warps, "num_stages": 1, "maxnreg": 255}


def _hidden(*values: int) -> tuple[int, ...]:
    """Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16. 2n + 3 is neither."""
    return tuple(2 * value + 3 for value in values)


def _describe(layout: Layout, order: Sequence[int], piece_stride: int) -> tuple[Any, ...]:
    """What `tiles.view` reads. The last stride stays visible: knowing that it is 1 lets Triton coalesce."""
    shape, stride, rank = layout
    leading = [stride[i - rank] if rank - i <= len(shape) and shape[i - rank] != 1 else 0 for i in order]
    last = stride[-1] if shape[-1] != 1 else 1
    return _hidden(piece_stride, *leading), _hidden(*shape[-rank:]), _hidden(*stride[-rank:-1], 0), last


class _Plan(NamedTuple):
    pieces: int
    operands: list[tuple[Any, ...]]
    launches: list[tuple[int, Any]]  # programs, and what `tiles.work` reads


@functools.lru_cache(maxsize=4096)
def _plan(
    inputs: tuple[Layout | None, ...], outputs: tuple[Layout | None, ...], tiles: int, steps: int, least_steps: int
) -> _Plan:
    """Cached, since at 5-way this arithmetic takes longer than the kernel."""
    written = [x for x in outputs if x]
    batch = _broadcast([shape[:-rank] for shape, _, rank in filter(None, inputs)])
    shape, _, rank = written[0]
    own = (1,) * (len(batch) + rank - len(shape)) + shape[:-rank]
    # Dimensions are counted from the end. The summed ones go last, so a program's batch elements are consecutive.
    order = sorted(range(-len(batch), 0), key=lambda i: own[i] != batch[i])
    programs, repeats = math.prod(own) * tiles, math.prod(batch) // math.prod(own)
    wanted = max(1, min(ENOUGH_PROGRAMS // programs, repeats * steps // least_steps)) if len(written) == 1 else 1
    repeat_pieces = min(wanted, repeats)
    step_pieces = min(wanted // repeat_pieces, steps)
    pieces = repeat_pieces * step_pieces
    if pieces > 1:
        dense = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        outputs = tuple(x and (shape, dense, rank) for x in outputs)
    operands = [_describe(x, order, 0) if x else () for x in inputs]
    operands += [_describe(x, order, math.prod(shape) * (pieces > 1)) if x else () for x in outputs]
    extents, total = _hidden(pieces, *(batch[i] for i in order)), programs * pieces
    launches = [
        (
            min(MOST_PROGRAMS, total - first),
            (extents, _hidden(tiles, math.prod(own), repeats, steps, step_pieces, first)),
        )
        for first in range(0, total, MOST_PROGRAMS)
    ]
    return _Plan(pieces, operands, launches)


def launch(
    kernel: Any,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    tiles: int,
    steps: int = 1,
    least_steps: int = LEAST_STEPS,
    **constants: Any,
) -> None:
    """Calls `kernel(grid, *inputs, *outputs, ACC, **constants)` with `tiles` programs for each batch
    element of the outputs, unless they are all None.

    A program sums over the leading dimensions that the outputs lack, and over `steps` steps of its own.
    `tiles.work(grid)` gives it its share of both. A kernel that sums has one output.
    """
    output = next((x for x, _ in outputs if x is not None), None)
    if output is None:
        return
    layouts = (tuple(x if x is None else (x.shape, x.stride(), n) for x, n in some) for some in (inputs, outputs))
    plan, tensors = _plan(*layouts, tiles, steps, least_steps), [x for x, _ in (*inputs, *outputs)]
    wide = any(x is not None and x.dtype == torch.float64 for x in tensors)
    if plan.pieces > 1:
        staged = output.new_empty(plan.pieces, *output.shape, dtype=output.dtype if wide else torch.float32)
        tensors[len(inputs) :] = [x if x is None else staged for x, _ in outputs]
    operands = [x if x is None else (x, *rest) for x, rest in zip(tensors, plan.operands, strict=True)]
    for programs, grid in plan.launches:  # Triton 3.9 announces that it will stop making FMAs unless it is asked to
        kernel[(programs,)](grid, *operands, ACC=tl.float64 if wide else tl.float32, enable_fp_fusion=True, **constants)
    if plan.pieces > 1:
        sum_into(output, staged, (0,))


def sum_into(out: Tensor, x: Tensor, dims: tuple[int, ...]) -> None:
    """Sums over `dims`, and over the leading dimensions that `out` lacks; in one launch where that is all it takes."""
    shape = tuple(size for i, size in enumerate(x.shape) if i not in dims and i - x.dim() not in dims)
    if (out.dtype, out.shape) == (x.dtype, shape):
        torch.sum(x, dims, out=out)
    else:
        out.copy_(x.sum(dims).sum_to_size(out.shape))


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(max(s[i] for s in shapes if len(s) >= -i) for i in range(-max(map(len, shapes)), 0))


def broadcast(operands: Sequence[Operand]) -> tuple[int, ...]:
    """The leading dimensions of a call."""
    return _broadcast([x.shape[:-rank] for x, rank in operands if x is not None])
