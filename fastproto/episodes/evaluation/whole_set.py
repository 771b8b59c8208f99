"""Scores every row of a test set once, with a fitted classifier."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.arguments import argument, check_at_least
from fastproto.classifier.estimator import FewShotClassifier
from fastproto.classifier.labels import refuse_case_twins
from fastproto.classifier.overlap import are_own_examples
from fastproto.data.examples import Examples, labels_of
from fastproto.data.labels import spelled_as
from fastproto.data.reading import as_examples
from fastproto.episodes.evaluation.report import Report, what_ran
from fastproto.episodes.evaluation.tally import Tally
from fastproto.models.encoders.cuts import CutTexts
from fastproto.scoring.encoding import rows_of
from fastproto.scoring.identity import first_rows, identities_of
from fastproto.settings.evaluation import EvaluationConfig

_BINS = 15


def calibration_error(confidence: Tensor, is_right: Tensor) -> float:
    """The mean gap between the best class's probability and the accuracy, over 15 equal bins of that probability."""
    bins = (confidence * _BINS).long().clamp(max=_BINS - 1)
    return float(bins.bincount(confidence - is_right.double()).abs().sum() / len(confidence))


def evaluate_classifier(
    examples: Examples,
    classifier: FewShotClassifier,
    *,
    out_of_scope: Any = None,
    top_k: int = EvaluationConfig.top_k,
    progress: bool = False,
) -> Report:
    """The accuracy is that of the best class, whether or not the query is then rejected.

    Rows that are the classifier's own examples, or that repeat an earlier row, are left out and counted.

    Args:
        out_of_scope: the label of the rows that belong to no class. They count only toward `out_of_scope_caught`.
        top_k: also report how often the class is among this many.
    """
    started = time.perf_counter()
    check_at_least(1, top_k=top_k)
    snapshot = classifier.snapshot()
    examples = as_examples(examples, "examples", snapshot.contents.columns)
    known = snapshot.contents.classes.tolist()
    given = spelled_as(known, np.asarray(labels_of(examples), dtype=object))
    outside = None if out_of_scope is None else spelled_as(given, [out_of_scope])[0]
    _check_labels(given, known, outside)
    has_threshold = bool(classifier.false_rejects or classifier.target_accuracy)
    if outside is not None and outside not in known and not has_threshold:
        raise ValueError("this classifier rejects nothing; fit it with a rate of false rejects, such as 0.05")

    query = snapshot.encoded(examples, progress, classifier.cache_queries)
    number_of = {label: number for number, label in enumerate(known)}
    numbers = torch.tensor([number_of.get(label, -1) for label in given])
    distinct = torch.from_numpy(first_rows(identities_of(examples).exact, numbers.numpy()))
    unseen = distinct[~are_own_examples(snapshot.contents, examples, query, numbers)[distinct]]
    query, given = rows_of(query, unseen), [given[row] for row in unseen.tolist()]
    if not set(given) - {outside}:
        raise ValueError("every row of the classifier's classes is one of its own examples; test it on other rows")
    prepared = snapshot.prepared()
    k = min(top_k, prepared.support.largest_k) if top_k < len(number_of) else 1
    classes, logits, probabilities = prepared.answers(query, k, with_probabilities=True)
    is_rejected = classifier.rejection(snapshot).rejects(logits[:, 0], probabilities[:, 0])
    is_rejected |= classes[:, 0] == number_of.get(outside, -1)
    in_scope = torch.tensor([label != outside for label in given])
    truth = torch.tensor([number_of[label] for label in given if label != outside])
    is_right = classes[in_scope, 0] == truth
    tally = Tally(len(number_of))
    tally.add(0, truth.numpy()[np.newaxis], classes[in_scope].numpy()[np.newaxis])

    def share(flags: Tensor) -> float:
        return float(flags.double().mean())

    rejects = has_threshold or outside is not None
    encoder = prepared.model.encoder
    unknown_words = 0.0
    if not encoder.reads_vectors:
        with CutTexts().collecting():  # these inputs only count words; the queries were read whole
            unknown_words = encoder.unknown_share(encoder.inputs_of(examples[:: math.ceil(len(examples) / 5000)]))
    return Report(
        **tally.figures(prepared.labels),
        **what_ran(prepared.model, started),
        way=len(number_of),
        shot="all",
        queries=0,
        noise=0.0,
        seed=0,
        classes=len(number_of),
        sentences=len(unseen),
        trained_classes=snapshot.contents.source.count_trained(known),
        left_out=len(examples) - len(unseen),
        unknown_words=unknown_words,
        top_k=k,
        calibration_error=calibration_error(probabilities[in_scope, 0], is_right),
        false_rejects=share(is_rejected[in_scope]) if rejects else None,
        accuracy_after_rejecting=share(is_right & ~is_rejected[in_scope]) if rejects else None,
        out_of_scope_caught=None if in_scope.all() else share(is_rejected[~in_scope]),
    )


def _check_labels(given: list[Any], known: list[Any], outside: Any) -> None:
    allowed = {*known, outside}
    unknown = [label for label in given if label not in allowed]
    refuse_case_twins(unknown, known)
    if unknown:
        raise ValueError(
            f"{len(unknown)} rows have labels that the classifier lacks, such as {unknown[0]!r}; "
            f"{argument('select_classes')} leaves them out, and {argument('out_of_scope')} names the label of no class"
        )
    if outside is not None and outside not in given:
        raise ValueError(f"no row has the label {outside!r} of {argument('out_of_scope')}")
    if not set(given) - {outside}:
        raise ValueError("no row is of one of the classifier's classes")
