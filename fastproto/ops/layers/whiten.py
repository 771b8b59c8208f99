"""Whitening, in float32 and without gradients. It runs in C++ alone."""

import numpy as np
from torch import Tensor

from fastproto.backends import cpp


def whiten_by_shots(rows: Tensor, centre: Tensor, mixing: Tensor, deviations: Tensor) -> Tensor:
    """y − y Eᵀ M E at unit length, where y is rows (..., Q, D) less centre (..., 1, D), and E is (..., S, D)."""
    whitened = rows.new_empty(np.broadcast_shapes(rows.shape, centre.shape))
    cpp.launch("whiten.by_shots", [rows, centre[..., 0, :], deviations, mixing, whitened])
    return whitened


def whiten_by_features(rows: Tensor, centre: Tensor, root: Tensor) -> Tensor:
    """y L⁻ᵀ at unit length, where y is as above, and the root L (..., D, D) is lower triangular."""
    whitened = rows.new_empty(np.broadcast_shapes(rows.shape, centre.shape))
    cpp.launch("whiten.by_features", [rows, centre[..., 0, :], root, whitened])
    return whitened
