"""DN4, which matches each position of a query with its nearest positions in a class."""

import torch
from torch import Tensor

from fastproto.models.heads.base import Head
from fastproto.models.heads.maps import MapClasses
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.ops.core.integers import as_integer
from fastproto.ops.maxsim import maxsim


class DN4Head(Head):
    """The logit sums, over a query's positions, the k greatest cosines with the positions of a class's shots.

    From Li et al. 2019, "Revisiting Local Descriptor based Image-to-Class Measure for Few-shot Learning".

    Args:
        k: the number of neighbours. Logits are comparable only among classes of at least k positions in all.
    """

    takes_maps = True
    transductive = False
    takes_groups = True

    def __init__(self, k: int = 3) -> None:
        super().__init__()
        self.k = as_integer("DN4Head", "k", k, least=1)

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return _Descriptors(support, support_mask, self.k)


class _Descriptors(MapClasses):
    def __init__(self, support: Tensor, mask: Tensor | None, k: int) -> None:
        super().__init__(support, mask)
        self.k = k
        self.positions = self.support.flatten(-3, -2)
        self.mask = None if mask is None else torch.repeat_interleave(self.kept, support.shape[-2], -1)

    def scores(self, query: Tensor) -> Tensor:
        return maxsim(query, self.positions, None, self.mask, metric="cosine", k=self.k)
