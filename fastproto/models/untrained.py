"""A head that needs no training, on the vectors of an encoder or of a trained model."""

from typing import TypeGuard

from fastproto.models.batches import Batch
from fastproto.models.encoders.base import Encoder
from fastproto.models.encoders.vectors import Vectors
from fastproto.models.model import Model
from fastproto.models.registry import HEADS, new_head

CANDIDATES = ["proto", "subspace", "whitened", "whitened-subspace"]  # for leave-one-out; the first wins a tie


class Untrained(Model):
    """`head` is a name in `HEADS`. With None, it is still to be chosen among `CANDIDATES` by leave-one-out."""

    def __init__(self, source: Encoder | Model, head: str | None) -> None:
        if isinstance(source, Untrained):
            source = source.encoder if source.source is None else source.source
        super().__init__(source.encoder if isinstance(source, Model) else source)
        self.source: Model | None = source if isinstance(source, Model) else None
        self.head_undecided = head is None
        self.name = head or CANDIDATES[0]
        self.head = new_head(HEADS[self.name], self.encoder, {})

    def with_head(self, head: str) -> "Untrained":
        return Untrained(self, head).eval()

    def encode(self, sentences: Batch) -> Vectors:
        if self.source is None:
            return super().encode(sentences)
        return Vectors(self.source.vectors_in(self.source.encode(sentences)))


def has_undecided_head(model: Model) -> TypeGuard[Untrained]:
    return isinstance(model, Untrained) and model.head_undecided
