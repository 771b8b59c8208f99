"""Several processes under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed


class ProcessGroup(NamedTuple):
    """This process's place among those that share the work. By default it is alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, is_distributed: bool, device: torch.device) -> "ProcessGroup":
        """PyTorch's default process group, or this process alone. `device` is where this process's model is."""
        if not is_distributed:
            return cls()
        if not (distributed.is_available() and distributed.is_initialized()):
            raise ValueError("distributed=True needs torch.distributed.init_process_group first")
        if device.type == "cuda":  # NCCL gathers objects through the current device
            torch.cuda.set_device(device)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, for every process."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def average(self, x: Tensor) -> Tensor:
        """Replaces `x` by its mean over the processes. NCCL queues this on the GPU, so the host does not wait."""
        if self.size > 1:
            distributed.all_reduce(x.div_(self.size))
        return x


def is_under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE") or 1) > 1


def is_first() -> bool:
    """Whether this is the process that prints and writes."""
    return os.environ.get("RANK", "0") == "0" or not is_under_torchrun()


@contextmanager
def joined(device: str) -> Iterator[dict[str, Any]]:
    """Joins the group that torchrun started, if it did, and gives the keywords for `train` or `evaluate`."""
    if not is_under_torchrun():
        yield {}
        return
    if device == "cuda" and torch.cuda.is_available():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.startswith("cuda") and torch.cuda.is_available() else "gloo")
    try:
        yield {"distributed": True, "device": device}
    finally:
        distributed.destroy_process_group()
