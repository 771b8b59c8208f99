"""Hierarchical attention prototypical networks (Sun, Sun, Zhou and Lv, 2019)."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from fastproto.devices import upload
from fastproto.models.attended import AttentionHead, AttentionModel
from fastproto.models.base_encoder import Encoder
from fastproto.models.checks import check_features, check_positive
from fastproto.models.encoder import CNNEncoder, encoder_of
from fastproto.models.feature_attention import FeatureAttention
from fastproto.models.model import Encoded
from fastproto.models.prepared import PreparedClasses
from fastproto.ops.attention_pool import attention_pool
from fastproto.ops.masked_pool import masked_max_pool
from fastproto.ops.multi_cross_scores import multi_cross_scores, paired_cross_scores
from fastproto.ops.op import runs_cpp
from fastproto.ops.word_attention import word_attention

if TYPE_CHECKING:
    from fastproto.data import Sentences


class HAPNHead(AttentionHead):
    """logits = −attended_sqdist(q, S, multi_cross_scores(f(q), f(S), W, b), λ), with f linear and λ from
    `FeatureAttention`.

    Args:
        dim: D.
        shots: the K that the feature attention is built for. Any other K works too.
        hidden: H, the rows of W; D by default.
        instance_attention: off, the prototype is the mean.
        feature_attention: off, λ is 1.
    """

    pair_cost, least_pairs = 2, 1 << 10

    def __init__(
        self,
        dim: int,
        shots: int,
        hidden: int | None = None,
        instance_attention: bool = True,
        feature_attention: bool = True,
    ) -> None:
        super().__init__()
        hidden = dim if hidden is None else hidden
        check_positive(dim=dim, shots=shots, hidden=hidden)
        self.dim = dim
        self.project = nn.Linear(dim, dim) if instance_attention else None
        self.cross = nn.Linear(4 * dim, hidden) if instance_attention else None
        self.features = FeatureAttention(shots) if feature_attention else None

    def prepare(
        self, support: Tensor, support_mask: Tensor | None = None, feature_support: Tensor | None = None
    ) -> PreparedClasses:
        """λ comes from `feature_support`, of the shape of `support`, or from `support` without it."""
        if feature_support is not None:
            check_features("feature_support", feature_support, self.dim)
            if feature_support.shape[-3:] != support.shape[-3:]:
                raise ValueError(
                    f"head: feature_support must have the shape of support, {tuple(support.shape)}, "
                    f"got {tuple(feature_support.shape)}"
                )
        return self.attend(support, support_mask, feature_support)

    def compare(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        assert self.cross is not None
        return multi_cross_scores(query_keys, keys, self.cross.weight, self.cross.bias)

    def compare_pairs(self, query_keys: Tensor, keys: Tensor) -> Tensor:
        assert self.cross is not None
        return paired_cross_scores(query_keys, keys, self.cross.weight, self.cross.bias)


class HAPN(AttentionModel):
    """A sentence's vector is attention_pool(h, tanh(W h + b) · u) over its token states h, or their maximum without
    `word_attention`. λ always comes from the maximum. Takes the arguments of `HAPNHead` and of `CNNEncoder`."""

    name = "hapn"
    head: HAPNHead
    vectors = 2

    def __init__(
        self,
        vocabulary_size: int | Encoder,
        shots: int = 5,
        hidden: int | None = None,
        word_attention: bool = True,
        instance_attention: bool = True,
        feature_attention: bool = True,
        **encoder: int,
    ) -> None:
        switches = {"instance_attention": instance_attention, "feature_attention": feature_attention}
        settings = {"shots": shots, "hidden": hidden, "word_attention": word_attention, **switches}
        super().__init__(encoder_of(vocabulary_size, **encoder), **settings)
        dim = self.encoder.token_dim if word_attention else self.encoder.dim
        layers = nn.Linear(dim, dim), nn.Tanh(), nn.Linear(dim, 1, bias=False)
        self.word_scores = nn.Sequential(*layers) if word_attention else None
        if word_attention:
            self.encoder.amplify_words(6)
        self.head = HAPNHead(dim, shots, hidden, **switches)

    def encode(self, sentences: "Sentences") -> Encoded:
        if self.word_scores is None:
            return (self.encoder(sentences),) * 2
        encoder, mask = self.encoder, sentences.mask
        if isinstance(encoder, CNNEncoder) and runs_cpp(mask):
            hidden, _, score = self.word_scores
            return word_attention(encoder.look_up(sentences), encoder.conv, hidden, score, mask)
        states = encoder.states(sentences).relu() if isinstance(encoder, CNNEncoder) else encoder.states(sentences)
        mask = upload(mask, states.device)
        pooled = attention_pool(states, self.word_scores(states).squeeze(-1), mask)
        return encoder.finish(pooled), encoder.finish(masked_max_pool(states, mask))
