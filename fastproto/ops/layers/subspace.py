"""The subspace head for classes of few shots, in float32 and without gradients. It runs in C++ alone."""

import numpy as np
from torch import Tensor

from fastproto.backends import cpp


def subspace_factors(shots: Tensor, kept: Tensor, means: Tensor, centre: Tensor, ridge: float) -> list[Tensor]:
    """(..., N, K, D), (..., N, K), (..., N, D), (..., 1, D) → the planes, the offsets (..., N, K, 1) and the mixing."""
    planes, offsets, mixing = (shots.new_empty(*kept.shape, size) for size in (shots.shape[-1], 1, shots.shape[-2]))
    cpp.launch("subspace.factors", [shots, kept, means, centre, planes, offsets[..., 0], mixing], ridge)
    return [planes, offsets, mixing]


def subspace_logits(query: Tensor, centre: Tensor, means: Tensor, planes: Tensor, offsets: Tensor) -> Tensor:
    """The queries (..., Q, D), and what `subspace_factors` takes and gives → (..., Q, N)."""
    leading = np.broadcast_shapes(query.shape[:-2], means.shape[:-2])
    logits = query.new_empty(*leading, query.shape[-2], means.shape[-2])
    cpp.launch("subspace.logits", [query, centre[..., 0, :], means, planes, offsets[..., 0], logits])
    return logits
