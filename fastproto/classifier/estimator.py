"""A scikit-learn estimator over texts or vectors. It works without scikit-learn too."""

import dataclasses
import logging
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from fastproto.arguments import argument
from fastproto.checkpoint.description import stored_part
from fastproto.classifier import changes, fitting
from fastproto.classifier.answers import AnswerRows
from fastproto.classifier.contents import Contents
from fastproto.classifier.decisions import Decisions
from fastproto.classifier.file import PARAMETERS, SavedClassifier, read_classifier, write_classifier
from fastproto.classifier.inputs import (
    ReadExamples,
    as_read,
    check_column_names,
    chosen_column,
    column_names_of,
    examples_of,
    has_no_rows,
)
from fastproto.classifier.labels import class_numbers, labels_of, refuse_case_twins
from fastproto.classifier.overlap import rows_to_calibrate_on
from fastproto.classifier.prepared import PreparedClassifier
from fastproto.classifier.rejection import Aims, Rejection, rejection_for
from fastproto.classifier.snapshot import Snapshot
from fastproto.classifier.suggesting import suggestions
from fastproto.classifier.summary import Summary
from fastproto.data import example_of
from fastproto.data.examples import Embedded, Examples
from fastproto.data.formats.options import NO_COLUMNS
from fastproto.data.outputs import claiming_file
from fastproto.data.reading import as_queries
from fastproto.data.source import PathLike
from fastproto.models import Model
from fastproto.models.encoders.cuts import CutTexts
from fastproto.models.model import Encoded
from fastproto.models.transduction import refuse_transductive
from fastproto.models.untrained import Untrained, has_undecided_head
from fastproto.scoring.encoding import rows_of
from fastproto.scoring.resolving import ModelChoice, Source
from fastproto.settings.evaluation import AnswerConfig
from fastproto.settings.labelling import SUGGESTIONS

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import NotFittedError
except ImportError:
    BaseEstimator = type("BaseEstimator", (), {})
    ClassifierMixin = type("ClassifierMixin", (), {})
    NotFittedError = ValueError

_List = TypeVar("_List", bound=list[Any])


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """`fit` encodes the examples and keeps them. Nothing is trained, unless `finetune` is on.

    X is texts or vectors, in a list, an array, a DataFrame or a Hugging Face data set. A missing value is an error.
    Several threads may predict at once, also while another changes the classifier: each call answers by the state that
    it began with. It passes scikit-learn's `check_estimator`, and works without scikit-learn.

    Args:
        model: the name of a head that needs no training, or a model or a head of your own. By default it is the
            checkpoint's, or else the best by leave-one-out. A model is not copied, so fit again after training it.
        encoder: a Hugging Face model or its folder, for texts; by default all-MiniLM-L6-v2, or a multilingual one.
        checkpoint: a trained model, or its folder.
        shortlist: for MLMAN, score only this many nearest classes, which is approximate.
        device: where to compute.
        precision: "bfloat16" runs a pretrained encoder under autocast.
        cache_queries: keep the vectors of queries in the cache on disk, as those of the examples are.
        finetune: `fit` first tunes the encoder to the examples, which takes minutes. Its embedding tables stay fixed.
            If too few examples can be held out for `false_rejects` or `target_accuracy`, it stops before it trains.
        descriptions: a text for some labels, which counts as one more example. A label needs no other.
            Where labels count as examples too, they are read as words, such as "card arrival" for card_arrival.
        false_rejects: `classify` rejects the queries that look least like any class: so many that it would lose this
            share of the queries that do belong to one.
        progress: show a bar while encoding and tuning.
        keep_texts: answers quote the examples' texts, and `save` stores them. Off, `example` is a row's number.
            The texts of unlabelled rows are never kept.
        target_accuracy: `classify` rejects the queries that it is least sure of: so many that this share of its other
            answers is right.
        bundle: `save` stores the whole encoder and tokenizer, as it always does if they were fine-tuned.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        feature_names_in_: the columns of X, if it was a DataFrame. Later ones must have the same, in the same order.
        model_: the name of the head in use.
    """

    classes_: np.ndarray
    _snapshot: Snapshot
    _was_keeping_texts = False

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
        keep_texts: bool = False,
        target_accuracy: float | None = None,
        bundle: bool = False,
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
        self.keep_texts = keep_texts
        self.target_accuracy = target_accuracy
        self.bundle = bundle

    @property
    def _aims(self) -> Aims:
        return Aims(self.false_rejects, self.target_accuracy).checked()

    def fit(self, X: Any, y: Any, unlabelled: Any = None) -> "FewShotClassifier":
        """X is texts or an array of vectors. Earlier examples are forgotten. With descriptions, both may be empty.

        `unlabelled` is further rows of X's kind, whose classes are not known, and of which some may have none.
        Their repeats count once, and their copies and near-copies of examples are not used.
        """
        aims = self._aims
        given = ReadExamples([]) if self.descriptions and has_no_rows(X) else as_read(X)
        labels = labels_of(y, len(given))
        descriptions = fitting.checked_descriptions(self.descriptions, labels)
        source = ModelChoice.of(self).resolve(given or list(map(example_of, descriptions.values())), self.finetune)
        contents, examples = fitting.contents_of(source, given, labels, descriptions, self.keep_texts, self.progress)
        contents = dataclasses.replace(contents, feature_names=column_names_of(chosen_column(X, NO_COLUMNS)))
        pool = _filled_rows("unlabelled", unlabelled, contents)
        contents = fitting.with_pool(contents, pool, self.progress)
        decisions = None
        if self.finetune:
            contents, decisions = fitting.tuned(contents, examples, pool, aims, self.progress)
        snapshot = Snapshot(contents, decisions, self.shortlist)
        if any(aims):
            self.rejection(snapshot)  # raises if they cannot be met
        with self._changing():
            return self._hold(snapshot)

    def partial_fit(
        self,
        X: Any = (),
        y: Any = (),
        classes: Any = None,
        descriptions: Mapping[Any, str] | None = None,
        unlabelled: Any = None,
    ) -> "FewShotClassifier":
        """Adds the examples, descriptions and unlabelled rows that are new. The encoder stays as it is.

        A known example under another label gets that label, even if its case or punctuation differs.
        `classes` is needed only to declare a new label that differs from an old one only in case.
        """
        with self._changing():
            if not hasattr(self, "classes_"):
                self.fit(X, y, unlabelled)
                return self.partial_fit([], [], descriptions=descriptions) if descriptions else self
            contents = self.snapshot().contents
            pool = _filled_rows("unlabelled", unlabelled, contents)
            examples = ReadExamples([]) if (descriptions or pool) and has_no_rows(X) else _labelled_rows(X, contents)
            labels = labels_of(y, len(examples), contents.classes)
            declared = set(() if classes is None else classes)
            undeclared = (label for label in labels.tolist() if label not in declared)
            refuse_case_twins(undeclared, contents.classes.tolist(), "spell them alike, or name the label in classes=")
            contents = changes.grown(contents, examples, labels, self.keep_texts, self.progress)
            return self._change(fitting.with_pool(changes.described(contents, descriptions), pool, self.progress))

    def remove(self, *labels: Any) -> "FewShotClassifier":
        """Forgets these classes: their examples and their descriptions. A list of labels will do too."""
        flat = [x for some in labels for x in np.ravel(some).tolist()]
        with self._changing():
            contents = self.snapshot().contents
            return self._change(changes.without(contents, flat) if flat else contents)

    def forget(self, X: Any) -> "FewShotClassifier":
        """Removes these rows from the examples and the unlabelled rows, and drops all that was fitted with them.

        Their near-copies among the unlabelled rows go too, while similar examples stay and are named in a warning.
        It raises `ValueError` and changes nothing if the encoder was fine-tuned on one, or if the examples that are
        left cannot give the thresholds for rejecting.
        """
        with self._changing():
            snapshot = self.snapshot()
            contents = changes.forgotten(snapshot.contents, _filled_rows("X", X, snapshot.contents))
            if contents is snapshot.contents:
                return self
            decisions = changes.decisions_without_trace(snapshot.known_decisions, contents)
            snapshot = Snapshot(contents, decisions, self.shortlist)
            if any(self._aims) and (problem := self._why_aims_fail(snapshot)):
                raise ValueError(
                    f"nothing was forgotten, since the thresholds must be found again, and {problem}. Turn rejecting "
                    "off first, with calibrate(false_rejects=0, target_accuracy=0), and calibrate again afterwards"
                )
            return self._hold(snapshot)

    def calibrate(
        self, X: Any = None, y: Any = None, false_rejects: float | None = None, target_accuracy: float | None = None
    ) -> "FewShotClassifier":
        """Sets the rate of false rejects and the target accuracy. None leaves one as it is, and 0 turns it off.

        Given further labelled examples, it also takes the scores, the probabilities and the threshold from those, in
        place of held-out ones of its own. They do not become shots, and those that are shots already are left out.
        """
        asked = Aims(false_rejects, target_accuracy).checked()
        with self._changing():
            snapshot = self.snapshot()
            decisions = snapshot.prepared().decisions if X is None else self._calibrated_on(snapshot, X, y)
            aims = Aims(*(old if new is None else new for old, new in zip(self._aims, asked, strict=True)))
            is_new = any(new and new != old for old, new in zip(self._aims, asked, strict=True))
            if decisions.origin == "outdated" and is_new:
                raise ValueError("the classifier has changed since it was calibrated; a new rate needs labelled rows")
            if aims.target_accuracy and decisions.origin == "examples" and not decisions.calibration.answers:
                snapshot = Snapshot(snapshot.contents, None, self.shortlist)  # an old file has no record of them
                decisions = snapshot.prepared().decisions
            rejection_for(decisions.calibration, aims)  # raises if they cannot be met
            self._hold(snapshot.calibrated(decisions))
            self.false_rejects, self.target_accuracy = aims
        return self

    def _calibrated_on(self, snapshot: Snapshot, X: Any, y: Any) -> Decisions:
        examples = _labelled_rows(X, snapshot.contents)
        labels = labels_of(y, len(examples)).tolist()
        try:
            truth = class_numbers(labels, snapshot.contents.classes.tolist())
        except ValueError as error:
            raise ValueError(f"{error} (in the rows to calibrate on, which must all be of its classes)") from None
        query = snapshot.encoded(examples, self.progress, self.cache_queries)
        rows = rows_to_calibrate_on(snapshot.contents, examples, query, truth)
        if not len(rows):
            raise ValueError("every row to calibrate on is one of the classifier's own examples; give other rows")
        if len(rows) < len(examples):
            text = (
                f"left out {len(examples) - len(rows)} rows of the calibration, which repeat an example or each other"
            )
            logging.getLogger("fastproto").info(text)
        return snapshot.prepared().calibrated_on(rows_of(query, rows), truth[rows])

    def _changing(self) -> AbstractContextManager[Any]:
        """Changes take turns. Predicting never waits for one."""
        return self.__dict__.setdefault("_lock", threading.RLock())

    def _change(self, contents: Contents) -> "FewShotClassifier":
        if contents is self._snapshot.contents:
            return self
        decisions = changes.decisions_that_last(self._snapshot.known_decisions, contents, self._aims)
        snapshot = Snapshot(contents, decisions, self.shortlist)
        aims_may_fail = self.target_accuracy or not changes.can_hold_out_enough(contents, self._aims)
        problem = self._why_aims_fail(snapshot) if aims_may_fail else None
        if problem:
            earlier = self.prepared().decisions
            snapshot = Snapshot(contents, changes.outdated(earlier, contents, earlier.calibration), self.shortlist)
            self.rejection(snapshot)  # raises if the aims were not met before the change either
        keeps_thresholds = any(self._aims) and (problem or decisions)
        has_lost_classes = len(contents.classes) < len(self.classes_)
        if keeps_thresholds and has_lost_classes and not contents.is_tuned:
            changes.check_thresholds_still_fit(self.prepared(), snapshot.prepared(), self.rejection(snapshot))
        if problem:
            warnings.warn(f"the thresholds stay as they were, unchecked, since {problem}", stacklevel=3)
        return self._hold(snapshot)

    def _why_aims_fail(self, snapshot: Snapshot) -> str | None:
        calibration = snapshot.prepared().decisions.calibration
        try:
            rejection_for(calibration, self._aims)
        except ValueError as error:
            return str(error)
        return None

    def _hold(self, snapshot: Snapshot) -> "FewShotClassifier":
        contents = snapshot.contents
        attributes = {
            "n_features_in_": contents.source.model.encoder.input_features,
            "feature_names_in_": contents.feature_names,
            "classes_": contents.classes,
        }
        self._snapshot = snapshot
        self._was_keeping_texts |= bool(self.keep_texts)
        for name, value in attributes.items():
            if value is None:
                self.__dict__.pop(name, None)
            else:
                setattr(self, name, value)
        return self

    def snapshot(self) -> Snapshot:
        """The classifier as it is now. Later changes leave the result as it is."""
        if not hasattr(self, "classes_"):
            raise NotFittedError("this FewShotClassifier has no examples yet; call fit first")
        return self._snapshot

    def prepared(self) -> PreparedClassifier:
        return self.snapshot().prepared()

    def rejection(self, snapshot: Snapshot) -> Rejection:
        """Its thresholds. It raises if the snapshot's held-out examples cannot give them."""
        return rejection_for(snapshot.prepared().decisions.calibration, self._aims)

    def encoded(self, queries: Examples, progress: bool = False) -> Encoded:
        return self.snapshot().encoded(queries, progress, self.cache_queries)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def model_(self) -> str:
        snapshot = self.snapshot()
        model = snapshot.contents.source.model
        return snapshot.prepared().model.name if has_undecided_head(model) else model.name

    def summary(self) -> Summary:
        """The held-out accuracy, the weakest classes, and what was chosen. Print it."""
        return Summary.of(self.prepared(), self._aims)

    def classify(
        self, X: Any, top_k: int = AnswerConfig.top_k, reject_label: str = AnswerConfig.reject_label
    ) -> list[dict[str, Any]]:
        """For each query, the row that `fastproto predict` writes. An empty text gets a row with no label."""
        snapshot = self.snapshot()
        queries = _queries(X, snapshot.contents, may_be_empty=True)
        return list(self._rows(snapshot, queries, AnswerConfig(top_k, 0, reject_label), self._aims, False))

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
        config = AnswerConfig(top_k, reject_below or 0, reject_label, queries_at_once)
        aims = self._aims if reject_below is None else Aims()
        return self._rows(self.snapshot(), queries, config, aims, progress)

    def _rows(
        self, snapshot: Snapshot, queries: Iterable[Any], config: AnswerConfig, aims: Aims, progress: bool
    ) -> Iterator[dict[str, Any]]:
        answers = AnswerRows(snapshot, config, ("label", "score", "probability", "example"), aims, self.cache_queries)
        rows = answers.stream(as_queries(queries, snapshot.contents.columns), progress, CutTexts())
        return (row | {"rejected": answers.may_reject and row["label"] == config.reject_label} for row in rows)

    def predict(self, X: Any) -> np.ndarray:
        """The best class of each query. It refuses an empty text. Only `classify` rejects."""
        snapshot = self.snapshot()
        return snapshot.contents.classes[self._best_classes(snapshot, X)]

    def _best_classes(self, snapshot: Snapshot, X: Any) -> np.ndarray:
        queries = _queries(X, snapshot.contents)
        if not queries:
            return np.empty(0, dtype=np.int64)
        query = snapshot.encoded(queries, is_cached=self.cache_queries)
        return snapshot.prepared().answers(query, 1).classes[:, 0].numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """A softmax of each logit's gap to the best one, calibrated on held-out examples.

        A trained model gets only a temperature, as does a classifier with fewer than 20 held-out mistakes. Otherwise
        the gaps are also raised to a fitted power, and measured against the query's other gaps.

        An empty text says nothing, so all classes get the same probability.
        """
        snapshot = self.snapshot()
        queries = _queries(X, snapshot.contents, may_be_empty=True)
        count = len(snapshot.contents.classes)
        probabilities = np.full((len(queries), count), 1 / count)
        filled = [i for i, query in enumerate(queries) if query is not None]
        if filled:
            rows = [i + 1 for i in filled]
            query = snapshot.encoded([queries[i] for i in filled], is_cached=self.cache_queries, rows=rows)
            probabilities[filled] = snapshot.prepared().probabilities(query).numpy()
        return probabilities

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. Labels match as they do in files, where "3" is 3; one that is no class counts as wrong."""
        snapshot = self.snapshot()
        predicted = self._best_classes(snapshot, X)
        labels = labels_of(y, len(predicted)).tolist()
        truth = class_numbers(labels, snapshot.contents.classes.tolist(), may_be_unknown=True)
        return float(np.average(predicted == truth.numpy(), weights=sample_weight))

    def suggest(self, X: Any, count: int = SUGGESTIONS) -> list[dict[str, Any]]:
        """The rows of X that are most worth labelling, best first, as `fastproto suggest` writes them.

        Each has its `row` in X from 1, its `text`, three `suggested` classes with their `probability`, and an empty
        `label`. A ready-made vector is in `vector`, so that the filled table can be added to the classifier.
        """
        snapshot = self.snapshot()
        return suggestions(snapshot, _queries(X, snapshot.contents, may_be_empty=True), count, self.progress)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """One safetensors file with the examples' encodings, all that was fitted, and trained weights.

        A frozen encoder is only named, unless `bundle` is on.
        """
        snapshot = self.snapshot()
        if snapshot.contents.holds_tokens and not self.keep_texts:
            raise ValueError(
                "a model with a forward of its own needs the examples' tokens, so the file would give their texts "
                f"away; {argument('keep_texts', True)} allows that"
            )
        parameters = {name: getattr(self, name) for name in PARAMETERS}
        parameters["model"] = self.model if isinstance(self.model, str) else None
        contents = snapshot.contents
        if self._was_keeping_texts and not self.keep_texts:
            contents = dataclasses.replace(contents, texts=None)
        with claiming_file(path, overwrite):
            decisions = snapshot.known_decisions or snapshot.prepared().decisions
            is_untrained = isinstance(snapshot.contents.source.model, Untrained)
            solved = snapshot.prepared().solutions.tensors if is_untrained else {}
            write_classifier(path, SavedClassifier(contents, decisions, parameters, solved))

    @classmethod
    def load(
        cls,
        path: PathLike,
        encoder: str | nn.Module | None = None,
        device: str | None = None,
        precision: str | None = None,
        model: Any = None,
    ) -> "FewShotClassifier":
        """Opens a saved classifier, without fitting it again. `encoder` and `model` are as in `Checkpoint.load`.

        A bundled encoder is unpacked into a temporary folder while it loads.
        """
        choice = ModelChoice(None, encoder, model, None, device, precision)
        contents, decisions, parameters, solved = read_classifier(path, choice)
        source = contents.source
        refuse_transductive(source.model)
        if isinstance(stored_part(source.model), Model):
            parameters["checkpoint"] = source
        else:
            parameters["encoder"] = encoder or source.model.encoder.settings.get("name")
            parameters["finetune"] = bool(source.model.encoder.pretrained_parameters())
        classifier = cls(device=device, precision=precision, descriptions=contents.descriptions or None, **parameters)
        return classifier._hold(Snapshot(contents, decisions, classifier.shortlist, solved))


def _queries(X: Any, contents: Contents, may_be_empty: bool = False) -> list[Any]:
    if has_no_rows(X):
        return []
    X = chosen_column(X, contents.columns)
    check_column_names(X, contents.feature_names)
    return _with_features_checked(examples_of(X, may_be_empty, contents.columns), contents)


def _filled_rows(name: str, X: Any, contents: Contents) -> list[Any]:
    """Rows that need no label, without those whose text is empty. `name` is the argument's."""
    try:
        return [] if X is None else [row for row in _queries(X, contents, may_be_empty=True) if row is not None]
    except (TypeError, ValueError) as error:
        message = re.sub(r"^X\b", argument(name), str(error))
        raise type(error)(message) from None


def _labelled_rows(X: Any, contents: Contents) -> ReadExamples:
    check_column_names(chosen_column(X, contents.columns), contents.feature_names)
    return _with_features_checked(as_read(X, contents.columns), contents)


def _with_features_checked(examples: _List, contents: Contents) -> _List:
    expected = contents.source.model.encoder.input_features
    if isinstance(examples[0], Embedded) and expected not in (None, found := np.shape(examples[0].vector)[-1]):
        raise ValueError(f"X has {found} features, but FewShotClassifier is expecting {expected} features as input")
    return examples
