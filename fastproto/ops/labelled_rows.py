"""What the ops on labelled rows share. Their private ops get N as the length of a tensor, `slots`."""

import torch
from torch import Tensor

from fastproto.backends import cpp
from fastproto.ops.core.signature import Input

LABELS = Input("labels", "S", is_mask=True, is_labels=True)
SLOTS = Input("slots", "N", is_mask=True)


def _largest(labels: Tensor) -> int:
    if cpp.native is not None and labels.dim() == 1 and labels.dtype == torch.int64:
        return cpp.native.largest(labels)
    return int(labels.max())


def check_labels(op: str, labels: Tensor, classes: int) -> None:
    """Reading a GPU's labels would wait for it. There, sorting a label that is too large fails a device assertion."""
    if labels.is_cpu and labels.numel() and (largest := _largest(labels)) >= classes:
        raise ValueError(f"{op}: labels must be below classes, which is {classes}; got {largest}")


def sort_rows(labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """In C++: the rows in the order of their classes, (..., S), and where each class starts and ends, (..., N)."""
    order = labels.new_empty(labels.shape)
    bounds = labels.new_empty(*labels.shape[:-1], classes + 1)
    cpp.launch("sort_rows", (labels, order, bounds))
    return order, bounds[..., :-1], bounds[..., 1:]
