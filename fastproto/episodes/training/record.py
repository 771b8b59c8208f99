"""What a checkpoint records of its run, and the check that a resumed run is the same one."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from fastproto.arguments import argument
from fastproto.checkpoint.description import describe_model
from fastproto.checkpoint.errors import reporting_damage
from fastproto.checkpoint.folder import Contents, to_json
from fastproto.checkpoint.structure import first_difference, without_name
from fastproto.data.examples import IMAGES, Examples, kind_of, labels_of
from fastproto.data.lazy_rows import blocks_of
from fastproto.episodes.training.migrations import migrated_record
from fastproto.episodes.training.optimizers import summary
from fastproto.episodes.training.stepper import Stepper
from fastproto.models import Model
from fastproto.models.batches import Batch, tensors_of
from fastproto.scoring.identity import identities_of
from fastproto.settings.training import TrainingConfig

_OF_THE_DATA = ("classes", "data", "val_data", "vocabulary_size")


def digest(examples: Examples, inputs: Batch) -> str:
    """Tells one data set from another, as the model reads them."""
    labels = labels_of(examples)
    hashed = hashlib.sha256(repr(labels if isinstance(labels, list) else labels.tolist()).encode())
    if kind_of(examples) == IMAGES:  # their folder may move
        inputs = torch.from_numpy(identities_of(examples).exact)
    for x in tensors_of(inputs):
        for block in blocks_of(x):
            hashed.update(block.cpu().contiguous().view(-1).view(dtype=torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def record_of(config: TrainingConfig, stepper: Stepper, data: str, val_data: str | None) -> dict[str, Any]:
    """The recorded settings, with the values that they took in this run, as JSON gives them back."""
    record = config.recorded()
    record.update(stepper.sampler.setting, steps=stepper.steps, batch=stepper.batch, optimizer=None, schedule=None)
    if not stepper.model.encoder.pretrained_parameters():
        record["encoder_learning_rate"] = None
    if config.optimizer is not None and stepper.optimizers:
        record["optimizer"] = summary(stepper.optimizers[0], stepper.optimizers[0].param_groups)
    if config.schedule is not None and stepper.schedules:
        record["schedule"] = summary(stepper.schedules[0], [stepper.schedules[0].state_dict()])
    record.update(processes=stepper.group.size, data=data, val_data=val_data, classes=stepper.sampler.classes)
    return json.loads(to_json(record))


def check_same_run(out: Path, stored: Contents, model: Model, record: dict[str, Any]) -> None:
    def refusal(change: str) -> ValueError:
        return ValueError(f"cannot resume {out}: {change}; {argument('resume')} needs the same arguments")

    with reporting_damage(out):
        model.encoder.recognise(stored.description["encoder"])
    new = json.loads(to_json(describe_model(model)))
    asked = {"model": new["model"], **record, **new["settings"], "encoder": without_name(new["encoder"])}
    old = stored.description
    with reporting_damage(out):
        old_record = dict(old["training"])
        old_model = {"model": old["model"], **(old["settings"] or {}), "encoder": without_name(old["encoder"])}
        difference = first_difference(old["structure"], new["structure"])
    was = migrated_record(out, old_record) | old_model
    for name, value in asked.items():
        if was.get(name) != value and name in _OF_THE_DATA:
            raise refusal("it was trained on other data")
        if was.get(name) != value:
            raise refusal(f"it was trained with {argument(name)} {was.get(name)}, not {value}")
    if difference:
        raise refusal(f"it is another model: {difference}")
