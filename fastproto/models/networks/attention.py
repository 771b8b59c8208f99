"""What Proto-HATT and HAPN share: an example's key for instance attention is computed once, and kept with it."""

from typing import NamedTuple

from torch import Tensor

from fastproto.models.heads.attention import AttentionHead, Keyed
from fastproto.models.heads.base import declared_transductive, own_prepare
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.models.model import Encoded, Model, Recipe


class Encoding(NamedTuple):
    vectors: Tensor
    feature_source: Tensor | None = None  # what the feature scores are made of, if not the vectors
    keys: Tensor | None = None


class AttentionModel(Model):
    """If the head is swapped for another, or has a `prepare` or `forward` of its own, no keys are kept."""

    recipe = Recipe(15_000, 5_000, 4)  # Proto-HATT's

    @property
    def transductive(self) -> bool | None:
        return declared_transductive(self.head)

    def named(self, encoded: Encoded) -> Encoding:
        """An encoding is stored as its tensors alone. This gives them their names again."""
        raise NotImplementedError

    def _head_that_takes_keys(self) -> AttentionHead | None:
        head = own_prepare(self.head)
        return head if isinstance(head, AttentionHead) and type(head).prepare is AttentionHead.prepare else None

    def for_reuse(self, encoded: Encoded) -> Encoded:
        head = self._head_that_takes_keys()
        if head is None or head.project is None:
            return encoded
        return (*encoded, head.project(self.vectors_in(encoded)))

    def prepare_encoded(self, support: Encoded, support_mask: Tensor | None = None) -> PreparedClasses:
        head = self._head_that_takes_keys()
        if head is None:
            return super().prepare_encoded(support, support_mask)
        vectors, feature_source, keys = self.named(support)
        return head.attend(vectors, support_mask, feature_source, keys)

    def as_query(self, encoded: Encoded) -> Tensor | Keyed:
        vectors, _, keys = self.named(encoded)
        return vectors if keys is None else Keyed(vectors, keys)
