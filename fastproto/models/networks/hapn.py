"""Hierarchical attention prototypical networks (Sun, Sun, Zhou and Lv, 2019).

We have no published schedule, so it is trained as Proto-HATT is.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastproto.devices import upload
from fastproto.models.batches import Batch
from fastproto.models.encoders.cnn import EncoderSource, encoder_of
from fastproto.models.explanation import Explanation
from fastproto.models.heads.attention import HAPNHead
from fastproto.models.heads.prepared import shot_weights
from fastproto.models.model import Encoded
from fastproto.models.networks.attention import AttentionModel, Encoding
from fastproto.settings.names import ABLATIONS


class Pooled(NamedTuple):
    """A sentence's token states, pooled in two ways."""

    vectors: Tensor
    maxima: Tensor


class HAPN(AttentionModel):
    """A sentence's vector is attention_pool(h, tanh(W h + b) · u) over its token states h.

    Without `word_attention` it is their maximum. The feature scores always come from the maximum. It takes the
    arguments of `HAPNHead` and of `CNNEncoder`. Its vectors have unit length if those of a pretrained encoder do.
    """

    name = "hapn"
    ablations = ABLATIONS[name]

    def __init__(
        self,
        vocabulary_size: EncoderSource,
        shots: int = 5,
        hidden: int | None = None,
        word_attention: bool = True,
        instance_attention: bool = True,
        feature_attention: bool = True,
        **encoder: int,
    ) -> None:
        super().__init__(
            encoder_of(vocabulary_size, **encoder),
            shots=shots,
            hidden=hidden,
            word_attention=word_attention,
            instance_attention=instance_attention,
            feature_attention=feature_attention,
        )
        dim = self.encoder.token_dim if word_attention else self.encoder.dim
        layers = nn.Linear(dim, dim), nn.Tanh(), nn.Linear(dim, 1, bias=False)
        self.word_scores = nn.Sequential(*layers) if word_attention else None
        if word_attention:
            self.encoder.amplify_words(6)
        self.head = HAPNHead(dim, shots, hidden, instance_attention, feature_attention)

    def encode(self, sentences: Batch) -> Pooled:
        if self.word_scores is None:
            maxima = self.encoder.vectors_of(sentences)
            return Pooled(maxima, maxima)
        return Pooled(*self.encoder.attend_to_words(sentences, self.word_scores))

    @torch.no_grad()
    def explain(self, support: Batch, query: Batch, support_mask: Tensor | None = None) -> Explanation:
        explanation = super().explain(support, query, support_mask)
        return explanation._replace(support_words=self._word_weights(support), query_words=self._word_weights(query))

    def _word_weights(self, sentences: Batch) -> Tensor | None:
        if self.word_scores is None:
            return None
        logits = self.word_scores(self.encoder.attended_states(sentences)).squeeze(-1)
        return shot_weights(logits, upload(sentences.mask != 0, logits.device))

    def named(self, encoded: Encoded) -> Encoding:
        return Encoding(*encoded)
