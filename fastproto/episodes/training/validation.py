"""The accuracy on other classes that a run reports."""

import warnings

from fastproto.arguments import argument
from fastproto.data.examples import Examples
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.encoding import evaluating
from fastproto.episodes.evaluation import Report, score
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.episodes.training.record import digest
from fastproto.models import Model
from fastproto.models.batches import select_rows
from fastproto.settings.training import TrainingConfig

WAY = 5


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
    classes_for_noise = 1 if config.val_noise > 0 else 0
    way = max(2, min(WAY, len(classes) - classes_for_noise))
    try:
        return EpisodeSampler(
            labels, way, config.shot, config.queries, config.val_noise, config.seed, config.drop_small_classes
        )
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
        return score(self.model, self.inputs, self.sampler, self.episodes, group=group)
