"""Every kernel's tile sizes, in one table. `make gpu ARGS="--parts sweep"` times their neighbours on a GPU.

The sizes were chosen by counting instructions in the compiled code. None depends on the sizes of an episode, so a new
sentence length, batch size or number of classes compiles nothing. `maxnreg=128` keeps 16 warps resident, and
`maxnreg=255` stops the assembler from spilling a few registers to make room for one more program.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret

Sizes = dict[str, int]


class Tiles(NamedTuple):
    """The sizes for float32 on an H100. Each later field changes some of them, where it applies."""

    base: Sizes
    half: Sizes = {}  # bfloat16 and float16
    unaligned: Sizes = {}  # rows whose bytes do not divide by 16, which need more address registers
    half_unaligned: Sizes = {}  # both of those
    compact: Sizes = {}  # GPUs other than sm_90, which have less shared memory and no wgmma
    float64: Sizes = {}
    amd: Sizes = {}  # whose warps have 64 threads


TABLE = {
    "masked_pool": Tiles(dict(BLOCK_D=128, UNROLL=8, num_warps=1), half=dict(BLOCK_D=256)),
    "masked_pool_backward": Tiles(
        dict(BLOCK_T=64, BLOCK_D=128, UNROLL=4, num_warps=1), half=dict(BLOCK_D=256), unaligned=dict(BLOCK_D=64)
    ),
    "attention_pool": Tiles(dict(BLOCK_T=64, BLOCK_D=128, UNROLL=8, num_warps=1), half=dict(BLOCK_D=256)),
    "attention_pool_backward": Tiles(
        dict(BLOCK_T=8, BLOCK_D=128, num_warps=1), half=dict(BLOCK_T=4, BLOCK_D=256), unaligned=dict(BLOCK_D=128)
    ),
    "distances": Tiles(
        dict(BLOCK_Q=8, BLOCK_N=32, UNROLL=4, num_warps=4),
        half=dict(BLOCK_Q=4, BLOCK_N=64),
        unaligned=dict(BLOCK_Q=4, BLOCK_N=32, UNROLL=7, maxnreg=128),
        half_unaligned=dict(BLOCK_N=64, UNROLL=7),
    ),
    "distances_query_gradient": Tiles(
        dict(BLOCK_Q=4, BLOCK_D=128, UNROLL=4, num_warps=1), half=dict(BLOCK_D=256, UNROLL=2)
    ),
    "distances_class_gradients": Tiles(
        dict(BLOCK_N=4, BLOCK_D=256, UNROLL=2, num_warps=1, maxnreg=128), half=dict(UNROLL=4)
    ),
    "instance_scores": Tiles(dict(BLOCK_Q=4, BLOCK_M=32, BLOCK_D=16, num_warps=4), half=dict(BLOCK_D=32)),
    "instance_scores_backward": Tiles(
        dict(BLOCK_ROWS=4, BLOCK_D=256, UNROLL=2, num_warps=1),
        half=dict(UNROLL=4),
        float64=dict(BLOCK_ROWS=2, BLOCK_D=64),
    ),
    "attended_distances": Tiles(
        dict(BLOCK_Q=4, BLOCK_D=128, UNROLL=3, num_warps=1, maxnreg=128),
        half=dict(BLOCK_D=256, UNROLL=1),
        unaligned=dict(BLOCK_Q=8, BLOCK_D=128, UNROLL=1),
        compact=dict(UNROLL=1),
        float64=dict(BLOCK_Q=2, UNROLL=1),
    ),
    "attended_logit_gradient": Tiles(
        dict(BLOCK_Q=2, BLOCK_D=128, UNROLL=1, num_warps=1),
        half=dict(BLOCK_D=256, maxnreg=168),
        unaligned=dict(BLOCK_D=128),
        half_unaligned=dict(maxnreg=128),
    ),
    "attended_vector_gradients": Tiles(
        dict(BLOCK_Q=4, BLOCK_D=128, UNROLL=4, num_warps=1),
        half=dict(BLOCK_D=256, UNROLL=2, maxnreg=128),
        unaligned=dict(BLOCK_D=128, UNROLL=4),
        float64=dict(BLOCK_D=64),
    ),
    "cross_attention": Tiles(
        dict(BLOCK_Q=64, BLOCK_S=128, BLOCK_D=32, BLOCK_OUT=32, num_warps=8, num_stages=2),
        half=dict(BLOCK_D=128, BLOCK_OUT=128),
        unaligned=dict(BLOCK_D=32, BLOCK_OUT=16),
        half_unaligned=dict(BLOCK_D=64, BLOCK_OUT=64),
        compact=dict(BLOCK_Q=32, BLOCK_S=32, BLOCK_D=32, BLOCK_OUT=32, maxnreg=255),
        float64=dict(BLOCK_Q=16, BLOCK_S=32, BLOCK_D=16, BLOCK_OUT=16, num_warps=4),
    ),
    "cross_attention_backward": Tiles(
        dict(BLOCK_Q=64, BLOCK_S=128, BLOCK_D=32, BLOCK_OUT=32, num_warps=8, num_stages=2),
        half=dict(BLOCK_D=128, BLOCK_OUT=64),
        unaligned=dict(BLOCK_OUT=16),
        half_unaligned=dict(BLOCK_D=64, BLOCK_OUT=32),
        compact=dict(BLOCK_Q=32, BLOCK_S=32, BLOCK_D=32, BLOCK_OUT=32, maxnreg=255),
        float64=dict(BLOCK_Q=16, BLOCK_S=16, BLOCK_D=16, BLOCK_OUT=16, num_warps=4, maxnreg=255),
        amd=dict(BLOCK_D=16, BLOCK_OUT=16, num_warps=4),
    ),
    "multi_cross_hidden_layer": Tiles(
        dict(BLOCK_Q=8, BLOCK_M=16, BLOCK_H=128, BLOCK_D=16, num_warps=8, num_stages=3),
        half=dict(BLOCK_D=32),
        unaligned=dict(BLOCK_D=16),
        compact=dict(BLOCK_Q=4, BLOCK_H=64, BLOCK_D=16, maxnreg=255),
        float64=dict(BLOCK_Q=2, BLOCK_H=32),
    ),
    "multi_cross_vector_gradients": Tiles(
        dict(BLOCK_Q=8, BLOCK_M=16, BLOCK_H=32, BLOCK_D=64, num_warps=8, num_stages=3),
        compact=dict(BLOCK_H=16, BLOCK_D=32),
        float64=dict(BLOCK_H=16, BLOCK_D=16),
        amd=dict(num_warps=4),
    ),
    "multi_cross_weight_gradients": Tiles(
        dict(BLOCK_PAIRS=32, BLOCK_H=128, BLOCK_D=64, num_warps=8, num_stages=3),
        compact=dict(BLOCK_PAIRS=16, BLOCK_H=64, BLOCK_D=32, maxnreg=255),
        float64=dict(BLOCK_PAIRS=16, BLOCK_H=32, BLOCK_D=32),
    ),
    "conv_max_pool": Tiles(
        dict(BLOCK_D=128, BLOCK_T=64, BLOCK_E=32, num_warps=4, num_stages=3),
        half=dict(BLOCK_E=64),
        compact=dict(BLOCK_D=64, BLOCK_E=16, num_warps=8, num_stages=2, maxnreg=255),
        float64=dict(BLOCK_D=64, BLOCK_T=32, BLOCK_E=16),
    ),
    "conv_token_gradient": Tiles(
        dict(BLOCK_D=32, BLOCK_T=64, BLOCK_E=64, num_warps=4, num_stages=2),
        half=dict(BLOCK_D=64),
        compact=dict(BLOCK_D=16, maxnreg=255),
        float64=dict(BLOCK_D=16, BLOCK_T=32, BLOCK_E=32),
    ),
    "conv_filter_gradients": Tiles(dict(BLOCK_ROWS=32, BLOCK_E=64, num_warps=4), float64=dict(BLOCK_ROWS=16)),
    "search": Tiles(
        dict(BLOCK_Q=128, BLOCK_N=128, BLOCK_D=32, num_warps=8, num_stages=3),
        half=dict(BLOCK_D=16),
        compact=dict(BLOCK_Q=64, BLOCK_N=32, num_stages=2, maxnreg=255),
        float64=dict(BLOCK_Q=64, BLOCK_N=64, BLOCK_D=16, num_stages=2),
    ),
    "weighted_search": Tiles(
        dict(BLOCK_Q=128, BLOCK_N=128, BLOCK_D=16, num_warps=8, num_stages=3),
        compact=dict(BLOCK_Q=64, BLOCK_N=32, num_stages=2, maxnreg=255),
        float64=dict(BLOCK_Q=64, BLOCK_N=64, num_stages=2),
    ),
    "chosen_pairs": Tiles(dict(BLOCK_D=128, num_warps=1), half=dict(BLOCK_D=256)),
    "class_products": Tiles(
        dict(BLOCK_Q=128, BLOCK_S=64, BLOCK_D=64, num_warps=8, num_stages=2),
        half=dict(BLOCK_D=128),
        unaligned=dict(BLOCK_D=32),
        half_unaligned=dict(BLOCK_D=128),
        compact=dict(BLOCK_Q=64, BLOCK_S=32, BLOCK_D=32, num_stages=2, maxnreg=255),
        float64=dict(BLOCK_Q=32, BLOCK_S=32, BLOCK_D=16, num_stages=2),
    ),
    "class_search": Tiles(
        dict(BLOCK_Q=128, BLOCK_S=128, BLOCK_D=32, num_warps=8, num_stages=3),
        half=dict(BLOCK_D=16),
        compact=dict(BLOCK_Q=64, BLOCK_S=32, num_stages=2, maxnreg=255),
        float64=dict(BLOCK_Q=64, BLOCK_S=32, BLOCK_D=16, num_stages=2),
    ),
    "class_distances": Tiles(
        dict(BLOCK_Q=8, BLOCK_S=32, BLOCK_D=4, num_warps=4, maxnreg=128),
        half=dict(BLOCK_Q=4, BLOCK_S=64),
        unaligned=dict(BLOCK_Q=4, BLOCK_S=32, BLOCK_D=7),
        half_unaligned=dict(BLOCK_S=64),
        float64=dict(BLOCK_Q=4, BLOCK_D=1),
    ),
    "segment_pool": Tiles(dict(BLOCK_D=128, UNROLL=8, num_warps=1), half=dict(BLOCK_D=256)),
    "segment_pool_backward": Tiles(dict(BLOCK_S=64, BLOCK_D=128, UNROLL=4, num_warps=1), half=dict(BLOCK_D=256)),
}


def tiles(kernel: str, x: Tensor) -> dict[str, Any]:
    """The keywords to launch a kernel with, for the dtype, the rows and the device of `x`."""
    return options(kernel, x.dtype, x.shape[-1], x.device)


@functools.cache
def options(kernel: str, dtype: torch.dtype, features: int, device: torch.device) -> dict[str, Any]:
    """The device is the current one; it is an argument so that each has its own entry in the cache."""
    accumulator = tl.float64 if dtype == torch.float64 else tl.float32
    # Triton 3.9 announces that it will stop making FMAs unless it is asked to.
    return {**sizes_of(kernel, dtype, features), "ACC": accumulator, "enable_fp_fusion": True}


def sizes_of(kernel: str, dtype: torch.dtype, features: int) -> Sizes:
    """The table's sizes for the current GPU."""
    row = TABLE[kernel]
    architecture = 90 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch
    sizes = dict(row.base)
    if dtype.itemsize == 2:
        sizes |= row.half
    if features * dtype.itemsize % 16:
        sizes |= row.unaligned
        if dtype.itemsize == 2:
            sizes |= row.half_unaligned
    if architecture != 90 or dtype == torch.float64:
        sizes.pop("maxnreg", None)  # a cap on registers fits the code that it was chosen for, and no other
    if architecture != 90:
        sizes |= row.compact
    if dtype == torch.float64:
        sizes |= row.float64
    if isinstance(architecture, str):
        sizes |= row.amd
        sizes.pop("maxnreg", None)  # AMD's compiler has no such option
    return sizes
