"""The machine's limits, and the peak memory of a call."""

import ctypes
import functools
import platform
import re
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fastproto
from fastproto.backends import cpp


def synchronized(call: Callable[[], Any], device: str) -> Callable[[], Any]:
    def call_and_wait() -> Any:
        result = call()
        torch.cuda.synchronize()
        return result

    return call if device == "cpu" else call_and_wait


def on_one_thread(call: Callable[[], Any]) -> Callable[[], Any]:
    def call_alone() -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return call()
        finally:
            torch.set_num_threads(threads)

    return call_alone


def _seconds(call: Callable[[], Any], device: str) -> float:
    return min(timeit.repeat(synchronized(call, device), number=1, repeat=25))


def _peak_flops(device: str) -> float | None:
    if device != "cpu":
        from fastproto.benchmarks.gpu_fma_loop import fma_loop

        return fma_loop(device) / _seconds(lambda: fma_loop(device), device)
    if cpp.obstacle(device):
        return None
    done = torch.empty(torch.get_num_threads(), 2)
    return 1 / _seconds(lambda: cpp.launch("fma_loop", [done], 4e6), device) * done[:, 0].sum().item()


def _copy_seconds(block: torch.Tensor) -> float:
    """The mean of several copies, since one is not much longer than the wait for it."""
    other = torch.empty_like(block)
    return _seconds(lambda: [other.copy_(block) for _ in range(10)], "cuda") / 10


@functools.cache
def describe(device: str) -> dict[str, Any]:
    """`flops` is from a loop of FMAs, and `bandwidth` from summing 512 MiB, or on a GPU from copying them."""
    block = torch.ones(1 << 27, device=device)
    if device == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        instructions = f", {cpp.instructions()}" if cpp.available else ""
        name = f"{found[1] if found else platform.machine()}{instructions}, {torch.get_num_threads()} threads"
    else:
        name = torch.cuda.get_device_name(device)
    return {
        "name": name,
        "torch": torch.__version__,
        "backend": fastproto.backend_for(device),
        "flops": _peak_flops(device),
        "bandwidth": block.nbytes / (_seconds(block.sum, device) if device == "cpu" else _copy_seconds(block) / 2),
    }


def _resident(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak_bytes(call: Callable[[], Any], device: str) -> int | None:
    """The most memory that a call adds. On the CPU it is the process's, so that a kernel's own workspace counts;
    that needs Linux with glibc."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError, TypeError):
        return None
    before = _resident("VmRSS")
    result = call()
    peak = max(_resident("VmHWM"), _resident("VmRSS"))
    del result
    return peak - before
