"""A run's episodes, and the accuracy on other classes that it reports."""

import warnings
from typing import Literal

from fastproto.arguments import argument
from fastproto.data.examples import Examples
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.evaluation import Report, score
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.episodes.training.record import digest
from fastproto.models import Model
from fastproto.models.batches import select_rows
from fastproto.scoring.encoding import evaluating
from fastproto.settings.evaluation import EvaluationConfig
from fastproto.settings.training import TrainingConfig

WAY = 5


def training_sampler(
    labels: list[str], way: int | Literal["all"], noise: float, config: TrainingConfig
) -> EpisodeSampler:
    setting = config.shot, config.queries, noise, config.seed, config.drop_small_classes
    return EpisodeSampler(labels, way, *setting, described=config.descriptions is not None, na_rate=config.na_rate)


def validation_sampler(examples: Examples, training_classes: list[str], config: TrainingConfig) -> EpisodeSampler:
    labels = [example.label for example in examples]
    classes = set(labels)
    shared = sorted(classes.intersection(training_classes))
    if shared:
        warnings.warn(
            f"the training classes overlap the validation classes ({len(shared)} of {len(classes)}, such as "
            f"{shared[0]!r}), so validation overstates few-shot accuracy; {argument('select_classes')} leaves them out",
            stacklevel=3,
        )
    classes_outside = 1 if config.val_noise > 0 or config.na_rate > 0 else 0
    way = max(2, min(WAY, len(classes) - classes_outside))
    try:
        return training_sampler(labels, way, config.val_noise, config)
    except ValueError as error:
        raise ValueError(f"in the validation data, {error}") from None


class Validation:
    """Scores the model on the same episodes at every report."""

    def __init__(self, model: Model, examples: Examples, sampler: EpisodeSampler, episodes: int) -> None:
        self.model = model
        self.sampler = sampler
        self.episodes = episodes
        encoder = model.encoder
        self.inputs = encoder.inputs_of(examples)
        self.digest = digest(examples, self.inputs)
        with evaluating(model):  # data that the encoder cannot read fails now, and not at the first report
            encoder.vectors_of(encoder.placed(select_rows(self.inputs, slice(1))))

    def __call__(self, group: ProcessGroup) -> Report:
        config = EvaluationConfig(episodes=self.episodes, top_k=1, distributed=group.size > 1)
        return score(self.model, self.inputs, self.sampler, config)
