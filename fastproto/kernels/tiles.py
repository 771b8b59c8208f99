"""Every kernel's tile sizes, in one table. `make gpu ARGS="--parts sweep"` times their neighbours on a GPU.

The sizes were chosen by counting instructions in the compiled code. None depends on the sizes of an episode, so a new
sentence length, batch size or number of classes compiles nothing.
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
    half: Sizes = {}  # noqa: RUF012  # bfloat16 and float16
    compact: Sizes = {}  # noqa: RUF012  # GPUs other than sm_90, which have less shared memory
    amd: Sizes = {}  # noqa: RUF012  # whose warps have 64 threads
    float64: Sizes = {}  # noqa: RUF012


# fmt: off
TABLE = {
    "masked_pool": Tiles(dict(BLOCK_D=128, UNROLL=8, num_warps=1), half=dict(BLOCK_D=256)),
    "masked_pool_backward": Tiles(dict(BLOCK_T=64, BLOCK_D=128, UNROLL=8, num_warps=1), half=dict(BLOCK_D=256)),
    "attention_pool": Tiles(dict(BLOCK_T=64, BLOCK_D=128, UNROLL=8, num_warps=1), half=dict(BLOCK_D=256)),
    "attention_pool_backward": Tiles(dict(BLOCK_T=8, BLOCK_D=128, num_warps=1), half=dict(BLOCK_T=4, BLOCK_D=256)),
    "distances": Tiles(dict(BLOCK_Q=8, BLOCK_N=64, num_warps=4)),
    "distances_query_gradient": Tiles(dict(BLOCK_Q=8, BLOCK_D=128, UNROLL=4, num_warps=1), half=dict(BLOCK_Q=4, BLOCK_D=256)),
    "distances_class_gradients": Tiles(dict(BLOCK_N=4, BLOCK_D=128, UNROLL=4, num_warps=1), half=dict(BLOCK_D=256)),
    "instance_scores": Tiles(dict(BLOCK_Q=4, BLOCK_M=32, BLOCK_D=16, num_warps=4), half=dict(BLOCK_D=32)),
    "instance_scores_backward": Tiles(dict(BLOCK_ROWS=4, BLOCK_D=128, UNROLL=4, num_warps=1), half=dict(BLOCK_D=256)),
    "attended_distances": Tiles(dict(BLOCK_Q=4, BLOCK_D=128, num_warps=1), half=dict(BLOCK_D=256)),
    "attended_logit_gradient": Tiles(dict(BLOCK_Q=2, BLOCK_D=128, num_warps=1), half=dict(BLOCK_D=256)),
    "attended_vector_gradients": Tiles(dict(BLOCK_Q=4, BLOCK_D=128, UNROLL=4, num_warps=1), half=dict(BLOCK_D=256)),
    "cross_attention": Tiles(dict(BLOCK_Q=64, BLOCK_S=256, BLOCK_D=16, BLOCK_OUT=16, num_warps=8, num_stages=2), half=dict(BLOCK_D=32, BLOCK_OUT=32)),
    "cross_attention_backward": Tiles(dict(BLOCK_Q=64, BLOCK_S=128, BLOCK_D=32, BLOCK_OUT=32, num_warps=8, num_stages=2), half=dict(BLOCK_D=64, BLOCK_OUT=64)),
    "multi_cross_hidden_layer": Tiles(dict(BLOCK_Q=8, BLOCK_M=16, BLOCK_H=128, BLOCK_D=16, num_warps=8, num_stages=3)),
    "multi_cross_vector_gradients": Tiles(dict(BLOCK_Q=8, BLOCK_M=16, BLOCK_H=32, BLOCK_D=64, num_warps=8, num_stages=3)),
    "multi_cross_weight_gradients": Tiles(dict(BLOCK_PAIRS=32, BLOCK_H=128, BLOCK_D=64, num_warps=8, num_stages=3)),
    "conv_max_pool": Tiles(dict(BLOCK_D=128, BLOCK_T=64, BLOCK_E=32, num_warps=4, num_stages=3), half=dict(BLOCK_E=64)),
    "conv_token_gradient": Tiles(dict(BLOCK_D=32, BLOCK_T=64, BLOCK_E=64, num_warps=4, num_stages=2), half=dict(BLOCK_D=64)),
    "conv_filter_gradients": Tiles(dict(BLOCK_ROWS=64, BLOCK_E=64, num_warps=4)),
    "search": Tiles(dict(BLOCK_Q=128, BLOCK_N=128, BLOCK_D=32, num_warps=8, num_stages=3)),
    "weighted_search": Tiles(dict(BLOCK_Q=128, BLOCK_N=128, BLOCK_D=16, num_warps=8, num_stages=3)),
    "search_backward": Tiles(dict(BLOCK_D=128, num_warps=1), half=dict(BLOCK_D=256)),
}
# fmt: on


def tiles(kernel: str, x: Tensor) -> dict[str, Any]:
    """The keywords to launch a kernel with, for the dtype and the device of `x`."""
    return options(kernel, x.dtype, x.device)


@functools.cache
def options(kernel: str, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The device is the current one; it is an argument so that each has its own entry in the cache."""
    row = TABLE[kernel]
    architecture = 90 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch
    is_amd = isinstance(architecture, str)
    sizes = dict(row.base)
    if dtype.itemsize == 2:
        sizes |= row.half
    if architecture != 90:
        sizes |= row.compact
    if is_amd:
        sizes |= row.amd
        sizes.pop("maxnreg", None)
    if dtype == torch.float64:
        sizes |= row.float64
    # Triton 3.9 announces that it will stop making FMAs unless it is asked to.
    return {**sizes, "ACC": tl.float64 if dtype == torch.float64 else tl.float32, "enable_fp_fusion": True}
