"""A scikit-learn estimator over texts or vectors. It works without scikit-learn too."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fastproto.data.examples import Embedded
from fastproto.data.outputs import claiming_file
from fastproto.data.source import PathLike
from fastproto.episodes.checkpoint import Checkpoint
from fastproto.episodes.checkpoint.description import stored_part
from fastproto.episodes.encoding import concatenated, encode_examples
from fastproto.episodes.prediction.arrays import check_column_names, column_names_of, examples_of, labels_of
from fastproto.episodes.prediction.classifier_file import SavedClassifier, read_classifier, write_classifier
from fastproto.episodes.prediction.predictor import Predictor
from fastproto.episodes.resolving import Source, place, resolve_model
from fastproto.models import Model
from fastproto.models.batches import first_tensor, tensors_of, with_tensors
from fastproto.models.encoders.cache import storing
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
        cache_queries: keep the vectors of queries in the cache on disk, as those of the examples are.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        feature_names_in_: the columns of X, if it was a DataFrame. Later ones must have the same, in the same order.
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
        cache_queries: bool = False,
    ) -> None:
        self.model = model
        self.encoder = encoder
        self.checkpoint = checkpoint
        self.shortlist = shortlist
        self.device = device
        self.precision = precision
        self.cache_queries = cache_queries

    def fit(self, X: Any, y: Any) -> "FewShotClassifier":
        """X is texts or an array of vectors. Earlier examples are forgotten."""
        examples = examples_of(X)
        labels = labels_of(y, len(examples))
        source = resolve_model(
            examples, self.checkpoint, self.encoder, self.model, self.shortlist, self.device, self.precision
        )
        self._hold(source, encode_examples(source.model, examples), labels)
        return self._with_column_names(column_names_of(X))

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> "FewShotClassifier":
        """Adds examples, of old or new classes, and encodes those alone. `classes` is not needed, and is ignored."""
        if not hasattr(self, "classes_"):
            return self.fit(X, y)
        examples = self._examples_like_the_fitted(X)
        labels = labels_of(y, len(examples), self.classes_)
        if (labels.dtype.kind in "UT") != (self._labels.dtype.kind in "UT"):
            raise ValueError(f"y must hold labels like the earlier ones, such as {self._labels[0].item()!r}")
        encoded = concatenated(self._encoded, encode_examples(self._source.model, examples))
        return self._hold(self._source, encoded, np.concatenate([self._labels, labels]))

    def _hold(self, source: Checkpoint, encoded: Encoded, labels: np.ndarray) -> "FewShotClassifier":
        self._source = source
        self._encoded = encoded
        self._labels = labels
        # It is made on first use, so that a run of `partial_fit` prepares once. Predicting may not set an attribute.
        self._prepared: list[Predictor] = []
        self.classes_ = np.unique(labels)
        self.__dict__.pop("n_features_in_", None)
        if source.model.encoder.input_features is not None:
            self.n_features_in_ = source.model.encoder.input_features
        return self

    def _with_column_names(self, names: np.ndarray | None) -> "FewShotClassifier":
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = names
        return self

    def _examples_like_the_fitted(self, X: Any, may_be_empty: bool = False) -> list[Any]:
        check_column_names(X, getattr(self, "feature_names_in_", None))
        examples = examples_of(X, may_be_empty)
        expected = getattr(self, "n_features_in_", None)
        if isinstance(examples[0], Embedded) and expected not in (None, len(examples[0].vector)):
            raise ValueError(
                f"X has {len(examples[0].vector)} features, but FewShotClassifier is expecting {expected} "
                "features as input"
            )
        return examples

    def _check_fitted(self) -> None:
        if not hasattr(self, "classes_"):
            raise NotFittedError("this FewShotClassifier has no examples yet; call fit first")

    @property
    def _predictor(self) -> Predictor:
        if not self._prepared:
            classes = torch.from_numpy(self.classes_.searchsorted(self._labels))
            self._prepared[:] = [Predictor(self._source.model, self._encoded, classes, self.shortlist)]
        return self._prepared[0]

    def _queries(self, X: Any, may_be_empty: bool = False) -> list[Any]:
        self._check_fitted()
        has_no_rows = (X.shape[:1] == (0,)) if hasattr(X, "shape") else (isinstance(X, list | tuple) and not X)
        return [] if has_no_rows else self._examples_like_the_fitted(X, may_be_empty)

    def _encode_queries(self, queries: list[Any]) -> Encoded:
        with storing(self.cache_queries):
            query = encode_examples(self._source.model, queries)
        if type(self._encoded) is not type(query):  # a file holds bare tensors, which now take the queries' form
            device = first_tensor(query).device
            self._encoded = with_tensors(query, [x.to(device) for x in tensors_of(self._encoded)])
        return query

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of version 0.1.0 lacks some attributes."""
        self.__dict__.update({"precision": None, "cache_queries": False, **state, "_prepared": []})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def model_(self) -> str:
        self._check_fitted()
        model = self._source.model
        return self._predictor.model.name if has_undecided_head(model) else model.name

    def predict(self, X: Any) -> np.ndarray:
        queries = self._queries(X)
        if not queries:
            return self.classes_[:0].copy()
        query = self._encode_queries(queries)
        _, classes = self._predictor.topk(query, 1)
        return self.classes_[classes[:, 0].cpu().numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Softmax of the logits, at the temperature that fits held-out support examples best.

        An empty text says nothing, so all classes get the same probability.
        """
        queries = self._queries(X, may_be_empty=True)
        probabilities = np.full((len(queries), len(self.classes_)), 1 / len(self.classes_))
        filled = [i for i, query in enumerate(queries) if query is not None]
        if filled:
            query = self._encode_queries([queries[i] for i in filled])
            probabilities[filled] = self._predictor.probabilities(query).cpu().numpy()
        return probabilities

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        predicted = self.predict(X)
        return float(np.average(predicted == labels_of(y, len(predicted), self.classes_), weights=sample_weight))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """One safetensors file with the encoded examples and any trained weights. It names a frozen encoder."""
        self._check_fitted()
        parameters = {"model": self.model if isinstance(self.model, str) else None, "shortlist": self.shortlist}
        names = getattr(self, "feature_names_in_", None)
        with claiming_file(path, overwrite):
            saved = SavedClassifier(self._source, tensors_of(self._encoded), self._labels, parameters, names)
            write_classifier(path, saved)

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
        source, encoded, labels, parameters, column_names = read_classifier(path, encoder, model)
        place(source.model, device, precision)
        if isinstance(stored_part(source.model), Model):
            parameters["checkpoint"] = source
        else:
            parameters["encoder"] = encoder or source.model.encoder.settings.get("name")
        classifier = cls(device=device, precision=precision, **parameters)
        classifier._hold(source, tuple(x.to(source.model.encoder.device) for x in encoded), labels)
        return classifier._with_column_names(column_names)
