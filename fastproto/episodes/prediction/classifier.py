"""A scikit-learn estimator over texts or vectors. It works without scikit-learn too."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fastproto.data.text import PathLike
from fastproto.data.writing import check_new
from fastproto.episodes.checkpoint import Checkpoint
from fastproto.episodes.checkpoint.description import stored_part
from fastproto.episodes.encoding import concatenated, encode_examples
from fastproto.episodes.prediction.arrays import examples_of, labels_of
from fastproto.episodes.prediction.classifier_file import SavedClassifier, read_classifier, write_classifier
from fastproto.episodes.prediction.predictor import Predictor
from fastproto.episodes.resolving import Source, place, resolve_model
from fastproto.models import Model
from fastproto.models.batches import first_tensor, tensors_of, with_tensors
from fastproto.models.model import Encoded
from fastproto.models.untrained import has_undecided_head

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import NotFittedError
except ImportError:
    BaseEstimator = type("BaseEstimator", (), {})
    ClassifierMixin = type("ClassifierMixin", (), {})
    NotFittedError = ValueError


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Nothing is trained: `fit` encodes the examples and keeps them.

    Args:
        model: the name of a head that needs no training, or a model or a head of your own. By default it is the
            checkpoint's, or else the best by leave-one-out. A model is not copied, so fit again after training it.
        encoder: a Hugging Face model or its folder, for texts; all-MiniLM-L6-v2 by default.
        checkpoint: a trained model, or its folder.
        shortlist: for MLMAN, score only this many nearest classes, which is approximate.
        device: where to compute.
        precision: "bfloat16" runs a pretrained encoder under autocast.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        model_: the name of the head in use.
    """

    def __init__(
        self,
        model: Any = None,
        encoder: str | nn.Module | None = None,
        checkpoint: Source | None = None,
        shortlist: int | None = None,
        device: str | None = None,
        precision: str | None = None,
    ) -> None:
        self.model = model
        self.encoder = encoder
        self.checkpoint = checkpoint
        self.shortlist = shortlist
        self.device = device
        self.precision = precision

    def fit(self, X: Any, y: Any) -> "FewShotClassifier":
        """X is texts or an array of vectors. Earlier examples are forgotten."""
        examples = examples_of(X)
        labels = labels_of(y, len(examples))
        source = resolve_model(
            examples, self.checkpoint, self.encoder, self.model, self.shortlist, self.device, self.precision
        )
        return self._hold(source, encode_examples(source.model, examples), labels)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> "FewShotClassifier":
        """Adds examples, of old or new classes, and encodes those alone. `classes` is not needed, and is ignored."""
        if not hasattr(self, "classes_"):
            return self.fit(X, y)
        examples = examples_of(X)
        labels = labels_of(y, len(examples))
        if (labels.dtype.kind in "UT") != (self._labels.dtype.kind in "UT"):
            raise ValueError(f"y must hold labels like the earlier ones, such as {self._labels[0].item()!r}")
        encoded = concatenated(self._encoded, encode_examples(self._source.model, examples))
        return self._hold(self._source, encoded, np.concatenate([self._labels, labels]))

    def _hold(self, source: Checkpoint, encoded: Encoded, labels: np.ndarray) -> "FewShotClassifier":
        self._source = source
        self._encoded = encoded
        self._labels = labels
        self._predictor: Predictor | None = None  # made on first use, so that a run of `partial_fit` prepares once
        self.classes_ = np.unique(labels)
        self.__dict__.pop("n_features_in_", None)
        if source.model.encoder.input_features is not None:
            self.n_features_in_ = source.model.encoder.input_features
        return self

    def _check_fitted(self) -> None:
        if not hasattr(self, "classes_"):
            raise NotFittedError("this FewShotClassifier has no examples yet; call fit first")

    def _prepared(self) -> Predictor:
        if self._predictor is None:
            classes = torch.from_numpy(self.classes_.searchsorted(self._labels))
            self._predictor = Predictor(self._source.model, self._encoded, classes, self.shortlist)
        return self._predictor

    def _encode_queries(self, X: Any) -> Encoded:
        self._check_fitted()
        query = encode_examples(self._source.model, examples_of(X))
        if type(self._encoded) is not type(query):  # a file holds bare tensors, which now take the queries' form
            device = first_tensor(query).device
            self._encoded = with_tensors(query, [x.to(device) for x in tensors_of(self._encoded)])
        return query

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_predictor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of version 0.1.0 has a list `_prepared`, and lacks two attributes."""
        state.pop("_prepared", None)
        self.__dict__.update({"precision": None, "_predictor": None, **state})

    @property
    def model_(self) -> str:
        self._check_fitted()
        model = self._source.model
        return self._prepared().model.name if has_undecided_head(model) else model.name

    def predict(self, X: Any) -> np.ndarray:
        query = self._encode_queries(X)
        _, classes = self._prepared().topk(query, 1)
        return self.classes_[classes[:, 0].cpu().numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Softmax of the logits, at the temperature that fits held-out support examples best."""
        query = self._encode_queries(X)
        return self._prepared().probabilities(query).cpu().numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        predicted = self.predict(X)
        return float(np.average(predicted == labels_of(y, len(predicted)), weights=sample_weight))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """One safetensors file with the encoded examples and any trained weights. It names a frozen encoder."""
        self._check_fitted()
        check_new(path, overwrite)
        parameters = {"model": self.model if isinstance(self.model, str) else None, "shortlist": self.shortlist}
        write_classifier(path, SavedClassifier(self._source, tensors_of(self._encoded), self._labels, parameters))

    @classmethod
    def load(
        cls,
        path: PathLike,
        encoder: str | nn.Module | None = None,
        device: str | None = None,
        precision: str | None = None,
        model: Any = None,
    ) -> "FewShotClassifier":
        """`encoder` and `model` are as in `Checkpoint.load`."""
        source, encoded, labels, parameters = read_classifier(path, encoder, model)
        place(source.model, device, precision)
        if isinstance(stored_part(source.model), Model):
            parameters["checkpoint"] = source
        else:
            parameters["encoder"] = encoder or source.model.encoder.settings.get("name")
        classifier = cls(device=device, precision=precision, **parameters)
        return classifier._hold(source, tuple(x.to(source.model.encoder.device) for x in encoded), labels)
