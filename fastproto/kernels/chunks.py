"""Bounds the workspace of multi-cross's backward on a GPU, for Triton and the CUDA extension alike.

Every gradient needs the slopes of tanh, which cost a forward pass. So the pairs go in chunks, and one chunk's slopes
are kept.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from fastproto.torch_internals import add_each

SLOPES_AT_ONCE = 1 << 23
AXES = ("QD", "NKD", "HD", "HD", "QH", "NKH", "QNK")  # the trailing axes of each input, and then of the output


def blocks(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Blocks of `shape` with at most `most` elements, or one."""
    sizes = list(shape)
    while math.prod(sizes) > max(most, 1):
        longest = sizes.index(max(sizes))
        sizes[longest] = -(-sizes[longest] // 2)
    pairs = zip(shape, sizes, strict=True)
    return itertools.product(*([slice(i, i + step) for i in range(0, full, step)] for full, step in pairs))


def part(x: Tensor, axes: str, chunk: tuple[slice, ...]) -> Tensor:
    """What an operand holds of a chunk of (..., Q, N, K)."""
    own = dict(zip("QNK", chunk[-3:], strict=True))
    cuts = [*chunk[:-3], *(own.get(axis, slice(None)) for axis in axes)][-x.dim() :]
    return x[tuple(cut if extent > 1 else slice(None) for cut, extent in zip(cuts, x.shape, strict=True))]


def in_chunks(backward: Callable[..., None], operands: Sequence[Any]) -> None:
    """Calls a backward kernel on each chunk of its operands, and adds up the gradients in float32 or wider."""
    given = operands[: len(AXES)]
    results = operands[len(AXES) :]
    _, _, gap_weights, *_, grad = given
    H = gap_weights.shape[-2]
    if grad.numel() * H <= SLOPES_AT_ONCE:
        return backward(*operands)
    wanted = [i for i, x in enumerate(results) if x is not None]
    totals = {i: results[i].zero_().to(grad.dtype) for i in wanted}
    for chunk in blocks(grad.shape, SLOPES_AT_ONCE // H):
        parts = [part(x, axes, chunk) for x, axes in zip(given, AXES, strict=True)]
        gradients = {i: grad.new_empty(parts[i].shape) for i in wanted}
        backward(*parts, *map(gradients.get, range(len(results))))
        add_each([part(totals[i], AXES[i], chunk) for i in wanted], list(gradients.values()))
    for i in wanted:
        results[i].copy_(totals[i])
