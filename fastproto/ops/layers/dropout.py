"""The random keys from which a fused op makes its dropout mask, in forward and again in backward."""

import torch
from torch import Tensor, nn


def keys_and_rate(dropout: nn.Dropout, rows: tuple[int, ...]) -> tuple[Tensor | None, float]:
    """One key a row, from PyTorch's CPU generator; none if the layer would drop nothing."""
    if not dropout.training or dropout.p == 0:
        return None, 0.0
    return torch.randint(-(1 << 31), 1 << 31, rows, dtype=torch.int32, device="cpu"), float(dropout.p)
