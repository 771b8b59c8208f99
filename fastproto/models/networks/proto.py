"""Prototypical networks (Snell, Swersky and Zemel, 2017)."""

from fastproto.models.encoders.cnn import EncoderSource, encoder_of
from fastproto.models.heads.mean import ProtoHead
from fastproto.models.model import Model


class ProtoNet(Model):
    """Takes the arguments of `CNNEncoder`, or another encoder in place of the first."""

    name = "proto"

    def __init__(self, vocabulary_size: EncoderSource, **encoder: int) -> None:
        super().__init__(encoder_of(vocabulary_size, **encoder), ProtoHead())
