"""`train`: checks the arguments, builds the parts of a run, and hands them to the trainer."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fastproto.arguments import argument
from fastproto.backends import backend_for
from fastproto.checkpoint import Checkpoint, check_destination
from fastproto.data.descriptions import as_mapping
from fastproto.data.examples import IMAGES, TEXTS, Examples, kind_of, labels_of
from fastproto.data.labels import spelled_alike
from fastproto.data.limits import check_memory
from fastproto.data.outputs import claiming_folder
from fastproto.data.reading import as_examples
from fastproto.devices import gpu_memory, usable_device
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.episodes.training.building import blueprint_of, build_model
from fastproto.episodes.training.migrations import validates_on_distinct_rows
from fastproto.episodes.training.record import digest, record_of
from fastproto.episodes.training.run_folder import stored_descriptions
from fastproto.episodes.training.stepper import Stepper
from fastproto.episodes.training.trainer import Trainer
from fastproto.episodes.training.validation import Validation, ValidationEpisodes, training_sampler
from fastproto.models import Model
from fastproto.models.batches import Batch
from fastproto.models.encoders.cuts import CutTexts
from fastproto.scoring.encoding import with_descriptions
from fastproto.scoring.resolving import place
from fastproto.settings.training import TrainingConfig


def train(
    examples: Any,
    model: Any = "hatt",
    *,
    val: Any = None,
    config: TrainingConfig | None = None,
    **options: Any,
) -> Checkpoint:
    """Trains a model on episodes from `examples`, and returns it in evaluation mode.

    Args:
        examples: may also be a DataFrame, a Hugging Face data set, a pair (features, labels) of arrays or tensors, or
            a `TensorDataset`; so may `val`.
        model: a `Model`, which is trained in place. Or what to build one from: a name, a subclass of `Model`, a head,
            or the class of a head.
        val: examples to report 5-way accuracy on.
        config: the settings of the run.
        options: any fields of `TrainingConfig`, such as `steps`, `out`, `optimizer` and `schedule`.
    """
    config = dataclasses.replace(config or TrainingConfig(), **options)
    examples = as_examples(examples, "examples")
    if val is not None:
        examples, val = spelled_alike(examples, as_examples(val, "val"))
    own_device = model.encoder.device if isinstance(model, Model) else "cpu"
    device = usable_device(own_device if config.device is None else config.device)
    group = ProcessGroup.of(config.distributed, device)
    _check_arguments(config, group, has_val=val is not None)
    if config.out is None or group.rank > 0:
        return _train(examples, model, val, config, group, device)
    check_destination(config.out, overwrite=True)
    with claiming_folder(config.out):
        check_destination(config.out, config.overwrite or config.resume)
        return _train(examples, model, val, config, group, device)


def _train(
    examples: Examples,
    model: Any,
    val: Examples | None,
    config: TrainingConfig,
    group: ProcessGroup,
    device: torch.device,
) -> Checkpoint:
    backend = backend_for(device)
    labels = labels_of(examples)
    descriptions = None if config.descriptions is None else as_mapping(config.descriptions)
    sampler = training_sampler(labels, config.way, config.noise, config)
    resumed = stored_descriptions(Path(config.out))[:1] if config.resume and config.out is not None else []
    val_is_distinct = all(validates_on_distinct_rows(stored["training"] or {}) for stored in resumed)
    val_episodes = None if val is None else ValidationEpisodes(val, examples, sampler.classes, config, val_is_distinct)
    batch = config.batch or getattr(blueprint_of(model), "recipe", Model.recipe).batch
    _check_step_fits(sampler, -(-batch // group.size), device)

    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(int(config.seed) % 2**64)
        network = build_model(model, examples, config)
        network.encoder.adapt(examples)
        place(network, device, config.precision)
        cuts = CutTexts()
        with cuts.collecting():
            inputs = network.inputs_of(with_descriptions(network, examples, sampler.classes, descriptions))
            validation = None
            if val_episodes is not None:
                validation = Validation(network, val_episodes, descriptions, config.val_episodes)
        cuts.report()
        if group.rank > 0:  # the processes have the same weights, and different dropout
            torch.manual_seed((int(config.seed) + group.rank) % 2**64)
        stepper = Stepper(network, inputs, sampler, config, group)
        try:
            _check_stepper(stepper, has_val=val is not None)
            val_digest = None if validation is None else validation.digest
            record = record_of(config, stepper, digest(examples, inputs), val_digest) | {
                "val_is_distinct": val_is_distinct
            }
            checkpoint = Trainer(stepper, validation, config, record).run(
                f"training {network.name} on {len(sampler.classes)} classes, {_size_of(examples, network, inputs)}; "
                f"{backend} back end"
            )
        except BaseException:
            stepper.finish()  # the caller may go on using its own model
            raise
    network.eval()
    return checkpoint


def _size_of(examples: Examples, model: Model, inputs: Batch) -> str:
    if kind_of(examples) == TEXTS:
        return f"{len(examples)} sentences, {model.encoder.unknown_share(inputs):.1%} unknown words"
    return f"{len(examples)} {'images' if kind_of(examples) == IMAGES else 'examples'}"


def _check_arguments(config: TrainingConfig, group: ProcessGroup, has_val: bool) -> None:
    if config.keep == "best" and not has_val:
        raise ValueError(f"{argument('keep')} must be 'last', or 'best' together with {argument('val')}")
    if config.batch is not None and config.batch < group.size:
        raise ValueError(
            f"{argument('batch')} must be at least the number of processes, {group.size}; got {config.batch}"
        )


def _check_step_fits(sampler: EpisodeSampler, episodes: int, device: torch.device) -> None:
    """Any model keeps a row number and a vector for each sentence, and three numbers for each query and class."""
    queries = sampler.query_count
    sentences = sampler.way * sampler.support_size + queries
    check_memory(
        episodes * (64 * sentences + 12 * queries * sampler.way),
        f"a step of {episodes:,} {sampler.way:,}-way episodes",
        f"lower {argument('batch')} or {argument('way')}",
        gpu_memory(device),
    )


def _check_stepper(stepper: Stepper, has_val: bool) -> None:
    if not stepper.steps:
        text = f"{stepper.model.name} has nothing to train over a frozen encoder, and is saved as it is"
        warnings.warn(text, stacklevel=4)
    if not has_val and any(isinstance(x, ReduceLROnPlateau) and x.mode == "max" for x in stepper.schedules):
        raise ValueError("schedule: ReduceLROnPlateau in the mode 'max' watches the validation accuracy, and needs val")
