"""Sorts labelled rows by class, without waiting for the device."""

import torch
from torch import Tensor


def sort_rows(labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The order (..., S) and the bounds (..., N + 1): class n has the rows order[bounds[n] : bounds[n + 1]].

    They keep their own order, and the dropped rows come first.
    """
    groups = labels.clamp(min=-1) + 1
    counts = groups.new_zeros(*groups.shape[:-1], classes + 1).scatter_add_(-1, groups, torch.ones_like(groups))
    return groups.argsort(dim=-1, stable=True), counts.cumsum(-1)
