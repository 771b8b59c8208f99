"""A scikit-learn estimator over texts or vectors. It works without scikit-learn too."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from fastproto.checkpoint.description import stored_part
from fastproto.classifier import fitting
from fastproto.classifier.answers import AnswerRows
from fastproto.classifier.contents import Contents
from fastproto.classifier.decisions import Decisions
from fastproto.classifier.file import SavedClassifier, read_classifier, write_classifier
from fastproto.classifier.inputs import check_column_names, column_names_of, examples_of, has_no_rows, labels_of
from fastproto.classifier.prepared import PreparedClassifier
from fastproto.classifier.summary import Summary
from fastproto.data import example_of
from fastproto.data.examples import Embedded, Examples
from fastproto.data.labels import spelled_as
from fastproto.data.outputs import claiming_file
from fastproto.data.reading import as_queries
from fastproto.data.source import PathLike
from fastproto.models import Model
from fastproto.models.batches import first_tensor, tensors_of, with_tensors
from fastproto.models.encoders.cache import storing
from fastproto.models.encoders.cuts import CutTexts
from fastproto.models.model import Encoded
from fastproto.models.untrained import has_undecided_head
from fastproto.scoring.encoding import encode_examples
from fastproto.scoring.resolving import ModelChoice, Source
from fastproto.settings.evaluation import AnswerConfig

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import NotFittedError
except ImportError:
    BaseEstimator = type("BaseEstimator", (), {})
    ClassifierMixin = type("ClassifierMixin", (), {})
    NotFittedError = ValueError


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """`fit` encodes the examples and keeps them. Nothing is trained, unless `finetune` is on.

    Args:
        model: the name of a head that needs no training, or a model or a head of your own. By default it is the
            checkpoint's, or else the best by leave-one-out. A model is not copied, so fit again after training it.
        encoder: a Hugging Face model or its folder, for texts; all-MiniLM-L6-v2 by default.
        checkpoint: a trained model, or its folder.
        shortlist: for MLMAN, score only this many nearest classes, which is approximate.
        device: where to compute.
        precision: "bfloat16" runs a pretrained encoder under autocast.
        cache_queries: keep the vectors of queries in the cache on disk, as those of the examples are.
        finetune: `fit` first tunes the encoder to the examples, which takes minutes.
        descriptions: a text for some labels, which counts as one more example. A label needs no other.
        false_rejects: `classify` rejects the queries that look least like any class: so many that it would lose this
            share of the queries that do belong to one.
        progress: show a bar while encoding and tuning.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        feature_names_in_: the columns of X, if it was a DataFrame. Later ones must have the same, in the same order.
        model_: the name of the head in use.
    """

    classes_: np.ndarray
    _decisions: Decisions | None

    def __init__(
        self,
        model: Any = None,
        encoder: str | nn.Module | None = None,
        checkpoint: Source | None = None,
        shortlist: int | None = None,
        device: torch.device | str | None = None,
        precision: str | None = None,
        cache_queries: bool = False,
        finetune: bool = False,
        descriptions: Mapping[Any, str] | None = None,
        false_rejects: float | None = None,
        progress: bool = False,
    ) -> None:
        self.model = model
        self.encoder = encoder
        self.checkpoint = checkpoint
        self.shortlist = shortlist
        self.device = device
        self.precision = precision
        self.cache_queries = cache_queries
        self.finetune = finetune
        self.descriptions = descriptions
        self.false_rejects = false_rejects
        self.progress = progress

    def fit(self, X: Any, y: Any) -> "FewShotClassifier":
        """X is texts or an array of vectors. Earlier examples are forgotten. With descriptions, both may be empty."""
        fitting.check_rate(self.false_rejects)
        examples = [] if self.descriptions and has_no_rows(X) else examples_of(X)
        labels = labels_of(y, len(examples))
        descriptions = fitting.checked_descriptions(self.descriptions, labels)
        source = ModelChoice.of(self).resolve(examples or list(map(example_of, descriptions.values())), self.finetune)
        contents = fitting.contents_of(source, examples, labels, descriptions, self.progress)
        decisions = None
        if self.finetune:
            contents, decisions = fitting.tuned(contents, examples, self.progress)
        self._hold(contents, decisions)._with_column_names(column_names_of(X))
        return self.calibrate() if self.false_rejects else self

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, descriptions: Mapping[Any, str] | None = None
    ) -> "FewShotClassifier":
        """Adds examples and descriptions, of old or new classes, and encodes those alone. The encoder stays as it is.

        `classes` is not needed, and is ignored.
        """
        if not hasattr(self, "classes_"):
            self.fit(X, y)
            return self.partial_fit([], [], descriptions=descriptions) if descriptions else self
        examples = [] if descriptions and has_no_rows(X) else self._examples_like_the_fitted(X)
        labels = labels_of(y, len(examples), self.classes_)
        return self._change(fitting.grown(self._contents, examples, labels, descriptions, self.progress))

    def not_yet_held(self, examples: Examples) -> list[Any]:
        """The examples whose text is not among those of their class already."""
        self._check_fitted()
        held = set(zip(self._contents.texts or [], self._contents.labels.tolist(), strict=False))
        labels = spelled_as(self.classes_.tolist(), [example.label for example in examples])
        return [x for x, label in zip(examples, labels, strict=True) if (x.as_written(), label) not in held]

    def remove(self, *labels: Any) -> "FewShotClassifier":
        """Forgets these classes: their examples and their descriptions. A list of labels will do too."""
        self._check_fitted()
        return self._change(fitting.without(self._contents, [x for some in labels for x in np.ravel(some).tolist()]))

    def calibrate(self, X: Any = None, y: Any = None, false_rejects: float | None = None) -> "FewShotClassifier":
        """Sets the rate of false rejects, where 0 rejects nothing.

        Given further labelled examples, it also takes the scores, the probabilities and the threshold from those, in
        place of held-out ones of its own. They do not become shots.
        """
        fitting.check_rate(false_rejects)
        self._check_fitted()
        if X is None:
            decisions = self.prepared().decisions
        else:
            examples = self._examples_like_the_fitted(X)
            truth = fitting.class_numbers(labels_of(y, len(examples)), self.classes_.tolist())
            query = self.encoded(examples, self.progress)
            decisions = self.prepared().calibrated_on(query, truth)
        rate = self.false_rejects if false_rejects is None else false_rejects
        decisions.calibration.threshold(rate)  # raises if there are too few examples for that rate
        self._decisions = self.prepared().known_decisions = decisions
        self.false_rejects = rate
        return self

    def _change(self, contents: Contents) -> "FewShotClassifier":
        return self._hold(contents, fitting.decisions_that_last(self._decisions, contents))

    def _hold(self, contents: Contents, decisions: Decisions | None) -> "FewShotClassifier":
        self._contents = contents
        self._decisions = decisions
        # It is made on first use, so that a run of `partial_fit` prepares once. Predicting may not set an attribute.
        self._prepared: list[PreparedClassifier] = []
        self.classes_ = contents.classes
        self.__dict__.pop("n_features_in_", None)
        if contents.source.model.encoder.input_features is not None:
            self.n_features_in_ = contents.source.model.encoder.input_features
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

    def prepared(self) -> PreparedClassifier:
        self._check_fitted()
        if not self._prepared:
            self._prepared[:] = [PreparedClassifier(self._contents, self._decisions, self.shortlist)]
        return self._prepared[0]

    def _queries(self, X: Any, may_be_empty: bool = False) -> list[Any]:
        self._check_fitted()
        return [] if has_no_rows(X) else self._examples_like_the_fitted(X, may_be_empty)

    def encoded(self, queries: Examples, progress: bool = False) -> Encoded:
        with storing(self.cache_queries):
            query = encode_examples(self._contents.source.model, queries, progress)
        held = self._contents.encoded
        if type(held) is not type(query):  # a file holds bare tensors, which now take the queries' form
            tensors = [x.to(first_tensor(query).device) for x in tensors_of(held)]
            self._contents = dataclasses.replace(self._contents, encoded=with_tensors(query, tensors))
        return query

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared": []}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def model_(self) -> str:
        self._check_fitted()
        model = self._contents.source.model
        return self.prepared().model.name if has_undecided_head(model) else model.name

    def summary(self) -> Summary:
        """The held-out accuracy, the weakest classes, and what was chosen. Print it."""
        return Summary.of(self.prepared(), self.false_rejects)

    def classify(
        self, X: Any, top_k: int = AnswerConfig.top_k, reject_label: str = AnswerConfig.reject_label
    ) -> list[dict[str, Any]]:
        """For each query, the row that `fastproto predict` writes. An empty text gets a row with no label."""
        return list(self.classify_stream(self._queries(X, may_be_empty=True), top_k, reject_label))

    def classify_stream(
        self,
        queries: Iterable[Any],
        top_k: int = AnswerConfig.top_k,
        reject_label: str = AnswerConfig.reject_label,
        reject_below: float | None = None,
        queries_at_once: int = AnswerConfig.queries_at_once,
        progress: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """`classify` for queries that arrive one by one. `reject_below` is a score to use as the threshold."""
        self._check_fitted()
        config = AnswerConfig(top_k, reject_below or 0, reject_label, queries_at_once)
        rate = self.false_rejects if reject_below is None else None
        answers = AnswerRows(self, config, ("label", "score", "probability", "example"), rate)
        rows = answers.stream(as_queries(queries), progress, CutTexts())
        return (row | {"rejected": answers.may_reject and row["label"] == reject_label} for row in rows)

    def predict(self, X: Any) -> np.ndarray:
        """The best class of each query. Only `classify` rejects."""
        queries = self._queries(X)
        if not queries:
            return self.classes_[:0].copy()
        query = self.encoded(queries)
        return self.classes_[self.prepared().answers(query, 1).classes[:, 0].numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Softmax of the logits, at the temperature that fits held-out support examples best.

        An empty text says nothing, so all classes get the same probability.
        """
        queries = self._queries(X, may_be_empty=True)
        probabilities = np.full((len(queries), len(self.classes_)), 1 / len(self.classes_))
        filled = [i for i, query in enumerate(queries) if query is not None]
        if filled:
            query = self.encoded([queries[i] for i in filled])
            probabilities[filled] = self.prepared().probabilities(query).numpy()
        return probabilities

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        predicted = self.predict(X)
        return float(np.average(predicted == labels_of(y, len(predicted), self.classes_), weights=sample_weight))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """One safetensors file with the examples, their encodings and trained weights. A frozen encoder is named."""
        self._check_fitted()
        model = self.model if isinstance(self.model, str) else None
        parameters = {"model": model, "shortlist": self.shortlist, "false_rejects": self.false_rejects}
        names = getattr(self, "feature_names_in_", None)
        decisions = self._prepared[0].known_decisions if self._prepared else self._decisions
        with claiming_file(path, overwrite):
            write_classifier(path, SavedClassifier(self._contents, decisions, parameters, names))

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
        choice = ModelChoice(None, encoder, model, None, device, precision)
        contents, decisions, parameters, column_names = read_classifier(path, choice)
        source = contents.source
        if isinstance(stored_part(source.model), Model):
            parameters["checkpoint"] = source
        else:
            parameters["encoder"] = encoder or source.model.encoder.settings.get("name")
            parameters["finetune"] = bool(source.model.encoder.pretrained_parameters())
        classifier = cls(device=device, precision=precision, descriptions=contents.descriptions or None, **parameters)
        return classifier._hold(contents, decisions)._with_column_names(column_names)
