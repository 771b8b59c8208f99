"""The heads that need no training, on any encoder."""

from collections.abc import Callable, Sequence
from typing import Any

from fastproto.models.base_encoder import Encoder
from fastproto.models.catt import ContextAttentionHead
from fastproto.models.head import Head
from fastproto.models.model import Encoded, Group, Model
from fastproto.models.prepared import PreparedClasses
from fastproto.models.proto import ProtoHead
from fastproto.models.subspace import SubspaceHead
from fastproto.models.whitened import WhitenedHead

UNTRAINED_HEADS: dict[str, Callable[[], Head]] = {
    "proto": ProtoHead,
    "subspace": SubspaceHead,
    "whitened": WhitenedHead,
    "whitened-subspace": lambda: WhitenedHead(SubspaceHead(1.0), 0.8),
    "catt": ContextAttentionHead,
}
CANDIDATES = list(UNTRAINED_HEADS)[:4]  # those that are chosen among; the first wins a tie


class Untrained(Model):
    """The vectors of an encoder, or of a trained model, under one of `UNTRAINED_HEADS`; None leaves the choice open."""

    def __init__(self, source: Encoder | Model, head: str | None) -> None:
        source = source.source or source.encoder if isinstance(source, Untrained) else source
        super().__init__(source.encoder if isinstance(source, Model) else source)
        self.source: Model | None = source if isinstance(source, Model) else None
        self.is_open, self.name = head is None, head or CANDIDATES[0]
        self.head = UNTRAINED_HEADS[self.name]()
        self.workspace = 2 * self.encoder.dim**2 * isinstance(self.head, WhitenedHead)

    def with_head(self, head: str) -> "Untrained":
        return Untrained(self, head).eval()

    def encode(self, sentences: Any) -> Encoded:
        source = self.source
        return (self.encoder(sentences) if source is None else source.vectors_in(source.encode(sentences)),)

    def prepare_groups(self, groups: Sequence[Group], shortlist: int | None = None) -> list[PreparedClasses]:
        return self.head.prepare_groups([(support[0], mask) for support, mask in groups])
