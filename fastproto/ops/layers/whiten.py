"""Whitening by few shots, in float32 and without gradients. It runs in C++ alone."""

import numpy as np
from torch import Tensor

from fastproto.backends import cpp


def whiten_by_shots(rows: Tensor, centre: Tensor, mixing: Tensor, deviations: Tensor) -> Tensor:
    """y − y Eᵀ M E at unit length, where y is rows (..., Q, D) less centre (..., 1, D), and E is (..., S, D)."""
    whitened = rows.new_empty(np.broadcast_shapes(rows.shape, centre.shape))
    cpp.launch("whiten", [rows, centre[..., 0, :], deviations, mixing, whitened])
    return whitened
