"""What every whole model offers: an encoder and a head, called like a head."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional

from fastproto.models.base_encoder import Encoder
from fastproto.models.head import Head
from fastproto.models.prepared import PreparedClasses

if TYPE_CHECKING:
    from fastproto.data import Sentences

# All that a model computes from a sentence alone. Each tensor begins with the sentences' leading dimensions, so
# sentences can be encoded once and then gathered into episodes.
Encoded = tuple[Tensor, ...]
Group = tuple[Encoded, Tensor | None]  # some classes' shots, and their mask


class Model(nn.Module):
    """A model's first argument is the vocabulary size of a new `CNNEncoder`, or any other encoder.

    `type(model)(**model.settings)` builds another of the same shape; an encoder that was given must be given again.
    """

    name: str  # on the command line and in checkpoints
    head: Head
    workspace = 0  # numbers that preparing an episode takes, however small it is

    def __init__(self, encoder: Encoder, **settings: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.settings: dict[str, Any] = {**(encoder.settings if encoder.kind == "cnn" else {}), **settings}

    @classmethod
    def switches(cls) -> list[str]:
        """The arguments that, set to False, leave out a part of the model for an ablation."""
        return [name for name in inspect.signature(cls).parameters if name.endswith(("_attention", "_loss"))]

    def forward(self, support: "Sentences", query: "Sentences", support_mask: Tensor | None = None) -> Tensor:
        """Sentences (..., N, K, T) and (..., Q, T), and a mask (..., N, K) → the logits (..., Q, N)."""
        return self.prepare(support, support_mask)(query)

    def prepare(self, support: "Sentences", support_mask: Tensor | None = None) -> PreparedClasses:
        """Encodes the support once. The result takes `Sentences` as its queries."""
        return _SentenceClasses(self, self.prepare_encoded(self.encode(support), support_mask))

    def loss(
        self, support: "Sentences", query: "Sentences", labels: Tensor, support_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The training loss for the classes `labels` (..., Q), and the logits."""
        logits = self(support, query, support_mask)
        return cross_entropy(logits, labels), logits

    def encode(self, sentences: "Sentences") -> Encoded:
        return (self.encoder(sentences),)

    def for_reuse(self, encoded: Encoded) -> Encoded:
        """Adds what is worth keeping with a sentence that will be in many episodes. The two below take either."""
        return encoded

    def prepare_encoded(self, support: Encoded, support_mask: Tensor | None = None) -> PreparedClasses:
        """The result takes `self.as_query(encoded)` as its queries."""
        return self.head.prepare(support[0], support_mask)

    def prepare_groups(self, groups: Sequence[Group], shortlist: int | None = None) -> list[PreparedClasses]:
        """For one support set that comes as groups of classes. `shortlist` is MLMAN's."""
        return [self.prepare_encoded(*group) for group in groups]

    def vectors_in(self, encoded: Encoded) -> Tensor:
        """One vector a sentence, for another head to work on."""
        return encoded[0]

    def as_query(self, encoded: Encoded) -> Any:
        return encoded[0]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.expand(logits.shape[:-1]).flatten())


class _SentenceClasses(PreparedClasses):
    def __init__(self, model: Model, classes: PreparedClasses) -> None:
        self.model, self.classes, self.count = model, classes, classes.count

    def _encode(self, query: "Sentences") -> Any:
        return self.model.as_query(self.model.encode(query))

    def __call__(self, query: "Sentences") -> Tensor:
        return self.classes(self._encode(query))

    def attention(self, query: "Sentences") -> Tensor:
        return self.classes.attention(self._encode(query))

    def topk(self, query: "Sentences", k: int = 1) -> tuple[Tensor, Tensor]:
        return self.classes.topk(self._encode(query), k)
