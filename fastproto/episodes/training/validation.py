"""A run's episodes, and the accuracy on other classes that it reports."""

from typing import Literal

import numpy as np
import torch

from fastproto.arguments import argument
from fastproto.data.descriptions import Descriptions
from fastproto.data.examples import Examples, labels_of, selected
from fastproto.episodes.distinct import distinct_places, note_left_out
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.evaluation import Report, score
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.episodes.training.record import digest
from fastproto.models import Model
from fastproto.scoring.encoding import rows_of, with_descriptions
from fastproto.settings.evaluation import EvaluationConfig
from fastproto.settings.training import TrainingConfig

WAY = 5


def training_sampler(
    labels: list[str] | np.ndarray, way: int | range | Literal["all"], noise: float, config: TrainingConfig
) -> EpisodeSampler:
    setting = config.shot, config.queries, noise, config.seed, config.drop_small_classes
    described = config.descriptions is not None
    return EpisodeSampler(
        labels, way, *setting, described=described, na_rate=config.na_rate, dirichlet=config.dirichlet
    )


class ValidationEpisodes:
    """Draws them from the rows that copy neither each other nor a row of the training data."""

    def __init__(
        self,
        examples: Examples,
        training: Examples,
        training_classes: list[str],
        config: TrainingConfig,
        is_distinct: bool = True,
    ) -> None:
        self.examples = examples
        self.rows = distinct_places(examples, training) if is_distinct else np.arange(len(examples))
        if not len(self.rows):
            raise ValueError(f"every row of {argument('val')} is also in the training data, so none is left to score")
        note_left_out(len(examples) - len(self.rows), "validation rows")
        labels = labels_of(selected(examples, self.rows))
        classes_outside = 1 if config.val_noise > 0 or config.na_rate > 0 else 0
        way = max(2, min(WAY, len(set(labels)) - classes_outside))
        try:
            self.sampler = training_sampler(labels, way, config.val_noise, config)
        except ValueError as error:
            without = " without its copies" * (len(labels) < len(examples))
            raise ValueError(f"in the validation data{without}, {error}") from None
        self.trained_classes = len(set(self.sampler.classes).intersection(training_classes))


class Validation:
    """Scores the model on the same episodes at every report."""

    def __init__(
        self, model: Model, episodes: ValidationEpisodes, descriptions: Descriptions | None, count: int
    ) -> None:
        self.model = model
        self.episodes = episodes
        self.count = count
        examples = with_descriptions(model, episodes.examples, episodes.sampler.classes, descriptions)
        inputs = model.inputs_of(examples)
        self.digest = digest(examples, inputs)
        self.inputs = inputs
        if len(episodes.rows) < len(episodes.examples):
            described = np.arange(len(episodes.examples), len(examples))
            self.inputs = rows_of(inputs, torch.from_numpy(np.concatenate([episodes.rows, described])))
        # What the model cannot score fails now, and not at the first report. Training gets the same random numbers.
        device = model.encoder.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            self._scored(EvaluationConfig(episodes=min(2, count), top_k=1))

    def __call__(self, group: ProcessGroup) -> Report:
        return self._scored(EvaluationConfig(episodes=self.count, top_k=1, distributed=group.size > 1))

    def _scored(self, config: EvaluationConfig) -> Report:
        episodes = self.episodes
        return score(self.model, self.inputs, episodes.sampler, config, trained_classes=episodes.trained_classes)
