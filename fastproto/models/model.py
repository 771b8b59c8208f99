"""A whole model: an encoder and a head, called like a head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.data.examples import Examples
from fastproto.models.batches import Batch, can_join, map_joined
from fastproto.models.encoders.base import Encoder
from fastproto.models.encoders.vectors import Maps, Vectors, as_encoder
from fastproto.models.explanation import Explanation
from fastproto.models.heads.base import ClassGroup, check_head, own_prepare, prepare_with, takes_groups
from fastproto.models.heads.forward_only import ForwardClasses
from fastproto.models.heads.prepared import PreparedClasses, TransformedQueries

# All that a model computes from an example alone, as a tuple of tensors that begin with the examples' leading
# dimensions. Examples can thus be encoded once, and then gathered into episodes. Each model names the fields.
Encoded = Any


class Recipe(NamedTuple):
    """How a model is trained by default."""

    steps: int
    decay_every: int  # steps between divisions of the rate by 10
    batch: int  # episodes a step

    def rate_factor(self, step: int, steps: int) -> float:
        """For a run of `steps` steps, to which the schedule is scaled."""
        return 0.1 ** (step * self.steps // (max(steps, 1) * self.decay_every))


class Model(nn.Module):
    """Joins any encoder and any head.

    Args:
        encoder: an `Encoder`, or any module from examples (M, ...) to vectors (M, D) or feature maps (M, T, D), which
            becomes `self.encoder.module`.
        head: any module with `forward(support, query, support_mask=None)`. A subclass may set it later, or have none.
        settings: a subclass's own arguments, which its checkpoints record.
    """

    name: str  # on the command line, in checkpoints and in reports
    encoder: Encoder
    head: nn.Module
    recipe = Recipe(30_000, 20_000, 4)  # ProtoNet's
    ablations: tuple[str, ...] = ()  # the arguments that, set to False, leave out a part of the model
    takes_shortlist = False  # whether `prepare_groups` does
    built_with: dict[str, Any] | None = None  # the settings that `construct` was given, if it built this model

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(self, encoder: nn.Module, head: nn.Module | None = None, **settings: Any) -> None:
        super().__init__()
        self.encoder = as_encoder(encoder)
        if head is not None:
            check_head(head)
            if any(isinstance(module, Model) for module in head.modules()):
                raise TypeError(
                    f"a {type(head).__name__} around a Model is no head; pass the Model itself, which model.compile() "
                    "compiles in place"
                )
            self.head = head
        if type(self) is Model:
            self.name = type(head).__name__
        # A published model builds its own CNN, and so has that encoder's settings among its own.
        sizes = self.encoder.settings if "vocabulary_size" in self.encoder.settings else {}
        self.settings: dict[str, Any] = {**sizes, **settings}

    def forward(self, support: Batch, query: Batch, support_mask: Tensor | None = None) -> Tensor:
        """The encoder's inputs (..., N, K, T) and (..., Q, T), and a mask (..., N, K) → the logits (..., Q, N)."""
        if self.encoder.joins_batches and type(self).prepare is Model.prepare and can_join(support, query):
            shots, queries = map_joined(self.encode, support, query)
            return self.prepare_encoded(shots, support_mask)(self.as_query(queries))
        return self.prepare(support, support_mask)(query)

    def prepare(self, support: Batch, support_mask: Tensor | None = None) -> PreparedClasses:
        """Encodes the support once. The result takes the encoder's inputs as its queries."""
        classes = self.prepare_encoded(self.encode(support), support_mask)
        return TransformedQueries(classes, lambda query: self.as_query(self.encode(query)))

    @property
    def takes_maps(self) -> bool:
        """Whether the head is given each example's feature map, instead of one vector."""
        return bool(getattr(getattr(self, "head", None), "takes_maps", False))

    def inputs_of(self, examples: Examples) -> Batch:
        """The inputs of a data set. `select_rows` gives some of them as `forward` takes them."""
        return self.encoder.stored_inputs(examples, self.takes_maps)

    @property
    def logit_scale(self) -> float:
        """What training multiplies the logits by."""
        return self.encoder.logit_scale if getattr(getattr(self, "head", None), "has_unscaled_logits", False) else 1.0

    def loss(
        self, support: Batch, query: Batch, labels: Tensor, support_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The training loss for the classes `labels` (..., Q), and the logits."""
        logits = self(support, query, support_mask)
        scale = self.logit_scale
        return cross_entropy(logits if scale == 1 else scale * logits, labels), logits

    @torch.no_grad()
    def explain(self, support: Batch, query: Batch, support_mask: Tensor | None = None) -> Explanation:
        """The logits of `forward`, and the attention weights behind them. Call `eval()` first, to turn dropout off."""
        if type(self).forward is not Model.forward or type(self).prepare is not Model.prepare:
            return Explanation(self(support, query, support_mask))
        classes = self.prepare_encoded(self.encode(support), support_mask)
        return classes.explain(self.as_query(self.encode(query)))

    # Evaluation and prediction encode each example once, and so call the methods below in place of `forward`.

    def encode(self, sentences: Batch) -> Encoded:
        if self.takes_maps:
            maps = self.encoder.maps_of(sentences)
            return Maps(maps.mean(-2), maps)
        return Vectors(self.encoder.vectors_of(sentences))

    def for_reuse(self, encoded: Encoded) -> Encoded:
        """Adds what is worth keeping with an example that will be in many episodes.

        `prepare_encoded` and `as_query` accept encodings with or without that.
        """
        return encoded

    def vectors_in(self, encoded: Encoded) -> Tensor:
        """One vector for each example."""
        vectors, *_ = encoded
        return vectors

    def as_query(self, encoded: Encoded) -> Any:
        return encoded if self.takes_maps and own_prepare(self.head) is None else self._for_head(encoded)

    def _for_head(self, encoded: Encoded) -> Tensor:
        return encoded.maps if self.takes_maps else self.vectors_in(encoded)

    def prepare_encoded(self, support: Encoded, support_mask: Tensor | None = None) -> PreparedClasses:
        """The result takes `self.as_query(encoded)` as its queries."""
        if self.takes_maps and own_prepare(self.head) is None:
            return _through_forward_on_maps(self.head, support, support_mask)
        return prepare_with(self.head, self._for_head(support), support_mask)

    @property
    def takes_groups(self) -> bool:
        """Whether `prepare_groups` may be given more than one group."""
        return takes_groups(getattr(self, "head", None))

    def prepare_groups(self, groups: Sequence[ClassGroup], shortlist: int | None = None) -> list[PreparedClasses]:
        """`prepare_encoded` for one support set that comes as groups of classes."""
        head = own_prepare(getattr(self, "head", None))
        if len(groups) > 1 and head is not None and head.prepares_groups_together:
            return head.prepare_groups([(self._for_head(support), mask) for support, mask in groups])
        return [self.prepare_encoded(support, mask) for support, mask in groups]

    def numbers_to_prepare(self, features: int) -> int:
        """How many numbers preparing an episode takes, however few shots it has."""
        head = own_prepare(getattr(self, "head", None))
        return 0 if head is None else head.numbers_to_prepare(features)


def _through_forward_on_maps(head: nn.Module, support: Maps, support_mask: Tensor | None) -> PreparedClasses:
    def logits(shots: Maps, queries: Maps, mask: Tensor | None) -> Tensor:
        return head(shots.maps, queries.maps, mask)

    if support_mask is not None:
        support_mask = support_mask.bool()
        support = support._replace(maps=torch.where(support_mask[..., None, None], support.maps, 0))
    classes = ForwardClasses(logits, support, support_mask, getattr(head, "takes_leading_dimensions", False))
    K, T, D = support.maps.shape[-3:]
    classes.numbers_per_pair = K * T * max(T, D)
    return classes


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.expand(logits.shape[:-1]).flatten())
