"""A head that needs no training: the cosine with each class's mean."""

from torch import Tensor

from fastproto.models.heads import ranges
from fastproto.models.heads.base import Head
from fastproto.models.heads.linear import LinearClasses, as_rows
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.ops.layers.episode import unit


class CosineHead(Head):
    """SimpleShot (Wang et al., 2019, "SimpleShot: Revisiting Nearest-Neighbor Classification for Few-Shot Learning").

    The logit is scale times the cosine with the mean of a class's shots. A zero vector has the cosine 0. For the
    paper's centring, subtract the training classes' mean from the features beforehand.

    Args:
        normalize: whether the shots are scaled to unit length before their mean is taken.
    """

    transductive = False
    takes_groups = True
    ignores_rotation = True

    def __init__(self, *, scale: float = 10.0, normalize: bool = True) -> None:
        super().__init__()
        self.scale = ranges.positive("scale", scale)
        self.normalize = ranges.switch("normalize", normalize)

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        support, mask = self.checked(support, support_mask)
        weights = self.scale * unit(as_rows(support, self.normalize).sum(-2))
        return LinearClasses(support, mask, weights, weights.new_zeros(weights.shape[:-1]), normalize=True)
