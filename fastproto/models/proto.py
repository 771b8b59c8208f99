"""Prototypical networks (Snell, Swersky and Zemel, 2017)."""

from torch import Tensor

from fastproto.models.base_encoder import Encoder
from fastproto.models.encoder import encoder_of
from fastproto.models.head import Head
from fastproto.models.model import Model
from fastproto.models.prepared import PreparedClasses
from fastproto.models.prototypes import MeanPrototypes


class ProtoHead(Head):
    """The logit is minus the squared distance to the mean of a class's shots."""

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return MeanPrototypes(*self.checked(support, support_mask))


class ProtoNet(Model):
    """Takes the arguments of `CNNEncoder`."""

    name = "proto"

    def __init__(self, vocabulary_size: int | Encoder, **encoder: int) -> None:
        super().__init__(encoder_of(vocabulary_size, **encoder))
        self.head = ProtoHead()
