"""The token states of the CNN encoder, in plain PyTorch on every device."""

import torch
from torch import Tensor
from torch.nn import functional


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """conv1d with zero padding on (..., T, E), as one matrix product, which leaves each token's features dense."""
    window = weight.shape[-1]
    T = x.shape[-2]
    padded = functional.pad(x, (0, 0, window // 2, window // 2))
    windows = torch.cat([padded[..., i : i + T, :] for i in range(window)], -1)
    return functional.linear(windows, weight.transpose(1, 2).flatten(1), bias)
