"""Context attention: a class's shots attend to each other before they are averaged."""

from typing import cast

import torch
from torch import Tensor

from fastproto.models.explanation import Explanation
from fastproto.models.heads.base import Head
from fastproto.models.heads.mean import MeanPrototypes
from fastproto.models.heads.prepared import PreparedClasses, shot_weights
from fastproto.ops.cross_attention import cross_attention

_NUMBERS_AT_ONCE = 1 << 20


class ContextAttentionHead(Head):
    """Within a class, S ← softmax(scale · S Sᵀ) S; then as `ProtoHead`. The scale is 1/√D by default."""

    transductive = False
    takes_groups = True
    has_unscaled_logits = True

    def __init__(self, scale: float | None = None) -> None:
        super().__init__()
        self.scale = scale

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        support, mask = self.checked(support, support_mask)
        scale = max(support.shape[-1], 1) ** -0.5 if self.scale is None else self.scale
        return _ContextPrototypes(support, mask, scale)


class _ContextPrototypes(MeanPrototypes):
    def __init__(self, support: Tensor, mask: Tensor | None, scale: float) -> None:
        attended, _ = cross_attention(support, support, mask, mask, scale)
        super().__init__(attended, mask)
        self.support = support
        self.scale = scale

    def select(self, classes: Tensor) -> MeanPrototypes:
        chosen = cast(_ContextPrototypes, super().select(classes))
        chosen.support = self.support[classes]
        return chosen

    def explain(self, query: Tensor) -> Explanation:
        return Explanation(self(query), instance=self.attention(query))

    def attention(self, query: Tensor) -> Tensor:
        """A shot's weight is the mean of the attention that the class's shots pay it."""
        equal_weights = super().attention(query)
        shots = self.support.to(equal_weights.dtype)
        shares = self.kept / self.kept.sum(-1, keepdim=True).clamp(min=1).to(shots.dtype)
        size = max(1, _NUMBERS_AT_ONCE // max(1, self.kept.numel()))
        weights = torch.zeros_like(shares)
        for some, their_shares in zip(shots.split(size, -2), shares.split(size, -1), strict=True):
            paid = shot_weights(self.scale * some @ shots.mT, self.kept.unsqueeze(-2))
            weights = weights + (their_shares.unsqueeze(-1) * paid).sum(-2)
        return weights.unsqueeze(-3) + torch.zeros_like(equal_weights)
