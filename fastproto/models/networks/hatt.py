"""Hybrid attention-based prototypical networks (Gao, Han, Liu and Sun, 2019)."""

from fastproto.models.encoders.cnn import EncoderSource, encoder_of
from fastproto.models.heads.attention import HATTHead
from fastproto.models.model import Encoded
from fastproto.models.networks.attention import AttentionModel, Encoding
from fastproto.settings.names import ABLATIONS


class ProtoHATT(AttentionModel):
    """Takes the arguments of `HATTHead` and of `CNNEncoder`."""

    name = "hatt"
    ablations = ABLATIONS[name]

    def __init__(
        self,
        vocabulary_size: EncoderSource,
        shots: int = 5,
        instance_attention: bool = True,
        feature_attention: bool = True,
        **encoder: int,
    ) -> None:
        super().__init__(
            encoder_of(vocabulary_size, **encoder),
            shots=shots,
            instance_attention=instance_attention,
            feature_attention=feature_attention,
        )
        self.head = HATTHead(self.encoder.dim, shots, instance_attention, feature_attention)

    def named(self, encoded: Encoded) -> Encoding:
        vectors, *keys = encoded
        return Encoding(vectors, None, *keys)
