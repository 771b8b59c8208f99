"""Lets evaluation and prediction run a model that has a `forward` of its own."""

from torch import Tensor

from fastproto.devices import upload
from fastproto.models.batches import Batch, first_tensor
from fastproto.models.heads.forward_only import ForwardClasses
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.models.model import Model
from fastproto.models.transduction import is_transductive


def for_scoring(model: Model) -> Model:
    """The model itself, unless its `forward` may do something that `encode` and `prepare_encoded` would miss."""
    if type(model).forward is Model.forward and type(model).prepare is Model.prepare:
        return model
    return _ThroughForward(model)


class _ThroughForward(Model):
    """Encodes nothing beforehand, and hands the encoder's inputs to the model's `forward` in every episode."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.encoder)
        self.model = model
        self.name = model.name
        self.transductive = is_transductive(model)

    def encode(self, sentences: Batch) -> Batch:
        return sentences

    def as_query(self, encoded: Batch) -> Batch:
        return encoded

    def vectors_in(self, encoded: Batch) -> Tensor:
        return self.encoder.vectors_of(encoded).to(first_tensor(encoded).device)

    def prepare_encoded(self, support: Batch, support_mask: Tensor | None = None) -> PreparedClasses:
        classes = ForwardClasses(self._logits, support, support_mask, takes_leading_dimensions=False)
        classes.transductive = bool(self.transductive)
        return classes

    def _logits(self, support: Batch, query: Batch, mask: Tensor | None) -> Tensor:
        """The inputs of a pretrained encoder stay on the CPU, wherever the model is."""
        mask = None if mask is None else upload(mask, self.encoder.device)
        return self.model(support, query, mask).to(first_tensor(query).device)
