"""Nothing but independent FMAs: the measure of a GPU's peak float32 arithmetic, tensor cores aside."""

import torch
import triton
import triton.language as tl

WIDTH = 1024  # eight chains for each of a program's 128 threads


@triton.jit
def _chains(out: tl.tensor, rounds: tl.tensor, WIDTH: tl.constexpr) -> None:
    lanes = tl.arange(0, WIDTH)
    chain = lanes.to(tl.float32)
    for _ in range(rounds):
        for _ in tl.static_range(32):
            chain = tl.fma(chain, 0.75, 0.25)
    tl.store(out + tl.program_id(0) * WIDTH + lanes, chain)


def fma_loop(device: str, programs: int = 8192, rounds: int = 512) -> int:
    """Runs the loop, and returns its number of floating-point operations."""
    _chains[(programs,)](torch.empty(programs, WIDTH, device=device), rounds, WIDTH, enable_fp_fusion=True)
    return 2 * programs * WIDTH * rounds * 32
