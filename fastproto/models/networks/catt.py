"""Prototypical networks with context attention. We have no published schedule, so it is trained as ProtoNet is."""

from fastproto.models.encoders.cnn import EncoderSource, encoder_of
from fastproto.models.heads.context import ContextAttentionHead
from fastproto.models.heads.mean import ProtoHead
from fastproto.models.model import Model
from fastproto.settings.names import ABLATIONS


class ProtoCATT(Model):
    """The scale is 1/√word_dim. Without `context_attention` this is `ProtoNet`. Takes the arguments of `CNNEncoder`."""

    name = "catt"
    ablations = ABLATIONS[name]

    def __init__(self, vocabulary_size: EncoderSource, context_attention: bool = True, **encoder: int) -> None:
        super().__init__(encoder_of(vocabulary_size, **encoder), context_attention=context_attention)
        self.head = ContextAttentionHead(self.encoder.embedding_dim**-0.5) if context_attention else ProtoHead()
