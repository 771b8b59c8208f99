"""A classifier's unlabelled rows. It keeps their vectors and digests, and never their texts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.ops.nearest_prototypes import nearest_prototypes


class Pool(NamedTuple):
    """Distinct rows in the order of their digests, so that neither a file's order nor its repeats matter."""

    vectors: Tensor  # (P, D), on the CPU
    digests: np.ndarray  # (P), the loose ones

    def joined(self, other: "Pool") -> "Pool":
        digests, first = np.unique(np.concatenate([self.digests, other.digests]), return_index=True)
        return Pool(torch.cat([self.vectors, other.vectors])[first], digests)

    def without(self, digests: np.ndarray, vectors: Tensor, radius: float) -> "Pool | None":
        """The rows that have none of these digests, and lie beyond `radius` of all these vectors, if there are any."""
        is_kept = ~np.isin(self.digests, digests)
        if len(vectors):
            distances, _ = nearest_prototypes(self.vectors, vectors)
            is_kept &= (distances[:, 0] > radius**2).numpy()
        if is_kept.all():
            return self
        return Pool(self.vectors[torch.from_numpy(is_kept)], self.digests[is_kept]) if is_kept.any() else None
