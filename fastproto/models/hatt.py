"""Hybrid attention-based prototypical networks (Gao, Han, Liu and Sun, 2019)."""

from torch import Tensor, nn

from fastproto.models.attended import AttentionHead, AttentionModel
from fastproto.models.base_encoder import Encoder
from fastproto.models.checks import check_positive
from fastproto.models.encoder import encoder_of
from fastproto.models.feature_attention import FeatureAttention
from fastproto.models.prepared import PreparedClasses
from fastproto.ops.instance_scores import instance_scores


class HATTHead(AttentionHead):
    """logits = −attended_sqdist(q, S, instance_scores(g(q), g(S)), z), with g linear and z from `FeatureAttention`.

    Args:
        dim: D.
        shots: the K that the feature attention is built for. Any other K works too.
        instance_attention: off, the prototype is the mean.
        feature_attention: off, z is 1.
    """

    pair_cost, least_pairs = 6, 1 << 15

    def __init__(self, dim: int, shots: int, instance_attention: bool = True, feature_attention: bool = True) -> None:
        super().__init__()
        check_positive(dim=dim, shots=shots)
        self.dim = dim
        self.project = nn.Linear(dim, dim) if instance_attention else None
        self.features = FeatureAttention(shots) if feature_attention else None

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return self.attend(support, support_mask)

    def compare(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        return instance_scores(query_keys, keys)


class ProtoHATT(AttentionModel):
    """Takes the arguments of `HATTHead` and of `CNNEncoder`."""

    name = "hatt"

    def __init__(
        self,
        vocabulary_size: int | Encoder,
        shots: int = 5,
        instance_attention: bool = True,
        feature_attention: bool = True,
        **encoder: int,
    ) -> None:
        switches = {"instance_attention": instance_attention, "feature_attention": feature_attention}
        super().__init__(encoder_of(vocabulary_size, **encoder), shots=shots, **switches)
        self.head = HATTHead(self.encoder.dim, shots, **switches)
