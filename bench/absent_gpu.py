"""Lets the real Triton launchers run on a machine with no GPU.

Kernels are compiled for a named GPU, on CPU tensors, and their launches do nothing. Triton's interpreter must be off.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fastproto import devices
from fastproto.backends import triton as backend

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Launch(NamedTuple):
    kernel: str  # the module and the function, as in "masked_pool._pool"
    programs: int
    binary: Any  # Triton's CompiledKernel; None where nothing was compiled


class IdleDriver:
    """Stands in for Triton's driver. It accepts any binary, and runs none."""

    def __init__(self, target: str) -> None:
        self.target = TARGETS[target]
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 1 << 30}

    def load_binary(self, *_: Any) -> tuple[int, ...]:
        """The module, the function, its registers, its spills, and the most threads that it allows."""
        return 1, 1, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, *_: Any) -> Callable[..., None]:
        return lambda *_: None


def install(target: str) -> None:
    """Makes the `triton` back end take CPU tensors for this GPU, for the rest of the process."""
    triton.runtime.driver.set_active(IdleDriver(target))
    backend.obstacle = lambda device_type: None
    devices.gpu_memory = lambda device: 80_000_000_000


def record_launches(compiles: bool = True) -> list[Launch]:
    """Returns a list to which every later launch is added."""
    launches: list[Launch] = []
    run = JITFunction.run

    def recorded_run(kernel: JITFunction, *args: Any, grid: tuple[int], **options: Any) -> None:
        binary = run(kernel, *args, grid=grid, **options)
        module = kernel.fn.__module__.rpartition(".")[2]
        launches.append(Launch(f"{module}.{kernel.fn.__name__}", grid[0], binary))

    JITFunction.run = recorded_run
    if not compiles:
        triton.knobs.runtime.jit_cache_hook = lambda **_: True
    # No kernel fills the results, and some of them are used as indices.
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # type: ignore[method-assign]
    return launches
