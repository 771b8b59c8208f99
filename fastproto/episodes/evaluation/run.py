"""`evaluate`: checks the arguments, finds the model, runs the episodes and reports."""

import warnings
from typing import Any

import numpy as np
import torch

from fastproto.arguments import argument
from fastproto.checkpoint import Checkpoint
from fastproto.classifier.estimator import FewShotClassifier
from fastproto.data.arrays import joined
from fastproto.data.descriptions import descriptions_of
from fastproto.data.examples import Examples, labels_of, numbered_labels, selected
from fastproto.data.labels import spelled_alike
from fastproto.data.reading import as_examples
from fastproto.episodes.distinct import distinct, distinct_places
from fastproto.episodes.evaluation.measuring import score
from fastproto.episodes.evaluation.report import Report
from fastproto.episodes.evaluation.whole_set import evaluate_classifier
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Model
from fastproto.models.batches import Batch
from fastproto.scoring.encoding import with_descriptions
from fastproto.scoring.resolving import ModelChoice, Source
from fastproto.settings.evaluation import EPISODE_OPTIONS, EvaluationConfig


def evaluate(examples: Any, checkpoint: Source | None = None, **options: Any) -> Report:
    """Measures accuracy on episodes from `EpisodeSampler`. `EvaluationConfig` lists the options.

    `examples` may also be a DataFrame, a Hugging Face data set, a pair (features, labels) of arrays or tensors, or a
    `TensorDataset`.
    """
    config = EvaluationConfig(checkpoint=checkpoint, **options)
    if config.shot == "all":
        support, examples = _support_and_examples(examples, config)
        return evaluate_classifier(examples, _fitted(support, config), top_k=config.top_k, progress=config.progress)
    task = Task(examples, config)
    return task.report(ModelChoice.of(config).resolve(task.pool))


class Task:
    """The rows and the episodes of an evaluation, which are the same for every model."""

    def __init__(self, examples: Any, config: EvaluationConfig) -> None:
        self.config = config
        pool, examples = _support_and_examples(examples, config)
        self.pool = distinct(pool)
        self.sampler = sampler_for(self.pool, config)
        self.answerable: Examples = []
        self.truth = None
        self.left_out = len(pool) - len(self.pool)
        if config.support is not None:
            answerable = _answerable(examples, set(numbered_labels(self.pool).names), self.sampler)
            self.answerable, self.left_out = _unseen(answerable, self.pool)
            class_of_label = {label: number for number, label in enumerate(self.sampler.classes)}
            labels = numbered_labels(self.answerable)
            self.truth = torch.from_numpy(np.array([class_of_label[label] for label in labels.names])[labels.numbers])

    def inputs_for(self, model: Model) -> Batch:
        described = with_descriptions(model, self.pool, self.sampler.classes, self.config.descriptions)
        return model.inputs_of(joined(described, self.answerable))

    def report(self, source: Checkpoint, inputs: Batch | None = None) -> Report:
        classes = self.sampler.classes
        seen = source.count_trained(classes)
        if seen:
            warnings.warn(f"the model was trained on {seen} of these {len(classes)} classes", stacklevel=3)
        inputs = self.inputs_for(source.model) if inputs is None else inputs
        return score(
            source.model, inputs, self.sampler, self.config, self.truth, trained_classes=seen, left_out=self.left_out
        )


def _support_and_examples(examples: Any, config: EvaluationConfig) -> tuple[Examples, Examples]:
    """Without a support of their own, the examples are both."""
    examples = as_examples(examples, "examples")
    if config.support is None:
        return examples, examples
    support, examples = spelled_alike(as_examples(config.support, "support"), examples)
    return support, examples


def sampler_for(pool: Examples, config: EvaluationConfig) -> EpisodeSampler:
    """Draws the episodes that `evaluate` runs, if the pool is `distinct`."""
    if config.shot == "all":
        raise ValueError(f"{argument('shot')} must be a number here, since these are episodes")
    return EpisodeSampler(
        labels_of(pool),
        **{name: getattr(config, name) for name in EPISODE_OPTIONS},
        shots_only=config.support is not None,
        described=config.descriptions is not None,
    )


def _fitted(support: Examples, config: EvaluationConfig) -> FewShotClassifier:
    classifier = FewShotClassifier(**vars(ModelChoice.of(config)), progress=config.progress)
    labels = [example.label for example in support]
    if config.descriptions is not None:
        classes = sorted(set(labels))
        classifier.descriptions = dict(zip(classes, descriptions_of(classes, config.descriptions), strict=True))
    return classifier.fit(list(support), labels)


def _unseen(examples: Examples, support: Examples) -> tuple[Examples, int]:
    """The distinct examples that are not in the support, and the number of the others."""
    queries = selected(examples, distinct_places(examples, support))
    if not queries:
        raise ValueError(f"every row is also in {argument('support')}, so none is left to score")
    return queries, len(examples) - len(queries)


def _answerable(examples: Examples, support_labels: set[str], sampler: EpisodeSampler) -> Examples:
    """The examples whose class has enough shots."""
    labels = numbered_labels(examples)
    unknown = labels.rows_among(set(labels.names) - support_labels)
    if len(unknown):
        raise ValueError(
            f"{len(unknown)} rows have labels that the support set lacks, such as {examples[unknown[0]].label!r}; "
            f"{argument('select_classes')} leaves them out"
        )
    kept = selected(examples, labels.rows_among(set(sampler.classes)))
    if not kept:
        raise ValueError("no row is of a class that has enough shots")
    if len(kept) < len(examples):
        warnings.warn(f"left out {len(examples) - len(kept)} rows, of the classes with too few shots", stacklevel=3)
    return kept
