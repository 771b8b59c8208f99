"""A scikit-learn estimator over texts or vectors. It works without scikit-learn too."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fastproto.data import Embedded, Example
from fastproto.data.text import PathLike
from fastproto.data.words import example_of
from fastproto.data.writing import check_new, replacing
from fastproto.episodes.checkpoint import Checkpoint, CheckpointError, reading
from fastproto.episodes.inputs import concatenated
from fastproto.episodes.loading import settle
from fastproto.episodes.predictor import Predictor, encode
from fastproto.models.model import Encoded

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import NotFittedError
except ImportError:
    BaseEstimator, ClassifierMixin, NotFittedError = type("Base", (), {}), type("Mixin", (), {}), ValueError

FORMAT, VERSION = "fastproto-classifier", 1


def _examples(X: Any) -> list[Any]:
    if isinstance(X, str | bytes):
        raise TypeError("X must be a list of texts, not one string")
    if isinstance(X, list | tuple) and X and all(isinstance(x, Example | Embedded) for x in X):
        return list(X)
    X = X.detach().cpu().float() if isinstance(X, torch.Tensor) else X.toarray() if hasattr(X, "toarray") else X
    array = np.array(X, dtype=object) if isinstance(X, list | tuple) and X and isinstance(X[0], str) else np.asarray(X)
    if array.dtype.kind in "OUT" and array.shape[1:] in ((), (1,)) and any(isinstance(x, str) for x in array.flat):
        for i, text in enumerate(array.flat):
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"X[{i}] must be a text with something in it, got {text!r}")
        return [example_of(text) for text in array.flat]
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "fiubO":
        raise ValueError(f"X must be texts, or real numbers of shape (rows, features); got {array.dtype} {array.shape}")
    array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise ValueError(f"X[{np.isfinite(array).all(1).argmin()}] holds NaN or infinity")
    return list(map(Embedded, array))


def _labels(y: Any, count: int) -> np.ndarray:
    labels = np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"y must hold one label for each of the {count} rows of X, got shape {labels.shape}")
    if labels.dtype.kind == "f" and (labels % 1 != 0).any():
        raise ValueError("y must hold labels, and these are continuous or NaN")
    if labels.dtype == object:
        if len({isinstance(label, str) for label in labels.flat}) > 1 or any(label is None for label in labels.flat):
            raise ValueError("y must be all strings or all numbers, with none missing")
        labels = np.array(labels.tolist())
    return labels.flatten()


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Nothing is trained: `fit` encodes the examples and keeps them.

    Args:
        model: a head that needs no training. By default the checkpoint's, or else the best by leave-one-out.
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
        model: str | None = None,
        encoder: str | None = None,
        checkpoint: Checkpoint | PathLike | None = None,
        shortlist: int | None = None,
        device: str | None = None,
        precision: str | None = None,
    ) -> None:
        self.model, self.encoder, self.checkpoint = model, encoder, checkpoint
        self.shortlist, self.device, self.precision = shortlist, device, precision

    def fit(self, X: Any, y: Any) -> "FewShotClassifier":
        """X is texts or an array of vectors. Earlier examples are forgotten."""
        examples = _examples(X)
        labels = _labels(y, len(examples))
        source = settle(
            examples, self.checkpoint, self.encoder, self.model, self.shortlist, self.device, self.precision
        )
        return self._hold(source, encode(source, examples), labels)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> "FewShotClassifier":
        """Adds examples, of old or new classes, and encodes those alone. `classes` is not needed, and is ignored."""
        if not hasattr(self, "classes_"):
            return self.fit(X, y)
        examples = _examples(X)
        labels = _labels(y, len(examples))
        if (labels.dtype.kind in "UT") != (self._labels.dtype.kind in "UT"):
            raise ValueError(f"y must hold labels like the earlier ones, such as {self._labels[0].item()!r}")
        encoded = concatenated(self._encoded, encode(self._source, examples))
        return self._hold(self._source, encoded, np.concatenate([self._labels, labels]))

    def _hold(self, source: Checkpoint, encoded: Encoded, labels: np.ndarray) -> "FewShotClassifier":
        self._source, self._encoded, self._labels, self.classes_ = source, encoded, labels, np.unique(labels)
        self._prepared: list[Predictor] = []  # made on first use, so that a run of `partial_fit` prepares once
        self.__dict__.pop("n_features_in_", None)
        if source.model.encoder.kind == "vectors":
            self.n_features_in_ = source.model.encoder.dim
        return self

    def _predictor(self) -> Predictor:
        if not hasattr(self, "classes_"):
            raise NotFittedError("this FewShotClassifier has no examples yet; call fit first")
        if not self._prepared:
            classes = torch.from_numpy(self.classes_.searchsorted(self._labels))
            self._prepared.append(Predictor(self._source, self._encoded, classes, self.shortlist))
        return self._prepared[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared": []}

    @property
    def model_(self) -> str:
        return self._predictor().model.name

    def predict(self, X: Any) -> np.ndarray:
        _, classes = self._predictor().topk(encode(self._source, _examples(X)), 1)
        return self.classes_[classes[:, 0].cpu().numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Softmax of the logits, at the temperature that fits held-out support examples best."""
        return self._predictor().probabilities(encode(self._source, _examples(X))).cpu().numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        predicted = self.predict(X)
        return float(np.average(predicted == _labels(y, len(predicted)), weights=sample_weight))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """One safetensors file with the encoded examples and any trained weights. It names a frozen encoder."""
        if not hasattr(self, "classes_"):
            self._predictor()
        check_new(path, overwrite)
        description, weights = self._source.describe()
        state = {
            "format": FORMAT,
            "format_version": VERSION,
            "source": description,
            "vocabulary": self._source.vocabulary.words,
            "labels": self._labels.tolist(),
            "label_dtype": self._labels.dtype.str,
            "parameters": {"model": self.model, "shortlist": self.shortlist and int(self.shortlist)},
        }
        tensors = {f"encoded.{i}": x.cpu().clone() for i, x in enumerate(self._encoded)}
        tensors |= {f"weights.{name}": x for name, x in weights.items()}
        with replacing(Path(path), "wb") as file:
            file.write(safetensors.torch.save(tensors, {"fastproto": json.dumps(state)}))

    @classmethod
    def load(
        cls, path: PathLike, encoder: str | None = None, device: str | None = None, precision: str | None = None
    ) -> "FewShotClassifier":
        """`encoder` says where the same pretrained encoder is now, if it has moved."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                state = json.loads((file.metadata() or {})["fastproto"])
                tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            version, description = (state["format"], state["format_version"]), state["source"]
            words = state.get("vocabulary")
        except (KeyError, TypeError, ValueError, RecursionError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"{path} is not a saved FewShotClassifier, or is damaged: {error}") from None
        if version != (FORMAT, VERSION):
            raise CheckpointError(
                f"{path} has the format {version}, and this fastproto reads version {VERSION}; upgrade"
            )
        weights = {name.removeprefix("weights."): x for name, x in tensors.items() if name.startswith("weights.")}
        source = Checkpoint.rebuild(path, description, weights, words, encoder)
        trained = source if description["model"] is not None else None
        name = None if trained else getattr(source.model.encoder, "name", None)
        source = settle([], source, None, None, None, device, precision)
        with reading(path):
            self = cls(encoder=name, checkpoint=trained, device=device, precision=precision, **state["parameters"])
            encoded = [tensors[f"encoded.{i}"] for i in range(len(tensors) - len(weights))]
            labels = np.array(state["labels"], dtype=state["label_dtype"])
            if {x.shape[:1] for x in encoded} != {labels.shape}:
                raise ValueError("its labels do not fit its examples")
        return self._hold(source, tuple(x.to(source.model.encoder.device) for x in encoded), labels)
