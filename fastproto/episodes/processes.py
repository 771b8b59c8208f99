"""Several processes under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed


class Team(NamedTuple):
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, wanted: bool) -> "Team":
        """PyTorch's default process group if it is `wanted`, and otherwise this process alone."""
        if wanted and not (distributed.is_available() and distributed.is_initialized()):
            raise ValueError("distributed=True needs torch.distributed.init_process_group first")
        return cls(distributed.get_rank(), distributed.get_world_size()) if wanted else cls()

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


def is_first() -> bool:
    return os.environ.get("RANK", "0") == "0" or not launched()


def launched() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE") or 1) > 1


@contextmanager
def joined(device: str) -> Iterator[dict[str, Any]]:
    """Joins the group that torchrun started, if it did, and gives the keywords for `train` or `evaluate`."""
    if not launched():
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
