"""Prototypical networks with context attention: a class's shots attend to each other before they are averaged."""

from typing import cast

import torch
from torch import Tensor

from fastproto.models.base_encoder import Encoder
from fastproto.models.encoder import CNNEncoder, encoder_of
from fastproto.models.head import Head
from fastproto.models.model import Model
from fastproto.models.prepared import PreparedClasses
from fastproto.models.proto import ProtoHead
from fastproto.models.prototypes import MeanPrototypes, shot_weights
from fastproto.ops.cross_attention import cross_attention


class ContextAttentionHead(Head):
    """Within a class, S ← softmax(scale · S Sᵀ) S; then as `ProtoHead`. The scale is 1/√D by default."""

    def __init__(self, scale: float | None = None) -> None:
        super().__init__()
        self.scale = scale

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        support, mask = self.checked(support, support_mask)
        return _ContextPrototypes(
            support, mask, max(support.shape[-1], 1) ** -0.5 if self.scale is None else self.scale
        )


class _ContextPrototypes(MeanPrototypes):
    def __init__(self, support: Tensor, mask: Tensor | None, scale: float) -> None:
        super().__init__(cross_attention(support, support, mask, mask, scale)[0], mask)
        self.support, self.scale = support, scale

    def select(self, classes: Tensor) -> MeanPrototypes:
        chosen = cast(_ContextPrototypes, super().select(classes))
        chosen.support = self.support[classes]
        return chosen

    def attention(self, query: Tensor) -> Tensor:
        """A shot's weight is the mean of the attention that the class's shots pay it."""
        even = super().attention(query)
        shots = self.support.to(even.dtype)
        paid = shot_weights(self.scale * shots @ shots.mT, self.keep.squeeze(-3).unsqueeze(-2))
        return torch.einsum("...qnj,...njk->...qnk", even, paid)


class ProtoCATT(Model):
    """The scale is 1/√word_dim. Without `context_attention` this is `ProtoNet`. Takes the arguments of `CNNEncoder`."""

    name = "catt"

    def __init__(self, vocabulary_size: int | Encoder, context_attention: bool = True, **encoder: int) -> None:
        super().__init__(encoder_of(vocabulary_size, **encoder), context_attention=context_attention)
        size = self.encoder.word_dim if isinstance(self.encoder, CNNEncoder) else self.encoder.dim
        self.head = ContextAttentionHead(size**-0.5) if context_attention else ProtoHead()
