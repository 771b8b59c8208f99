"""Turns the record and the state of a run, as any release stored them, into today's."""

from pathlib import Path
from typing import Any

from fastproto.checkpoint.folder import Tensors
from fastproto.episodes.training.optim import LazySGD
from fastproto.episodes.training.state import flattened, under
from fastproto.episodes.training.stepper import Stepper
from fastproto.settings.training import TrainingConfig


def migrated_record(out: Path, record: dict[str, Any]) -> dict[str, Any]:
    """A run had the default of each option that did not exist when it was saved."""
    if "data" not in record:  # it is older than resuming, or `train` did not save it
        raise ValueError(f"cannot resume {out}: its checkpoint does not record its data")
    return TrainingConfig().recorded() | {"val_is_distinct": validates_on_distinct_rows(record)} | record


def validates_on_distinct_rows(record: dict[str, Any]) -> bool:
    """Version 0.2.0 validated on every row. Such a run goes on doing so, or its best step would rest on two scales."""
    return bool(record.get("val_is_distinct", False))


def shuffles_queries(record: dict[str, Any]) -> bool:
    """Version 0.2.0 never did. Such a run goes on without, or dropout would lead it to other weights."""
    return bool(record.get("shuffles_queries", False))


def migrated_state(state: Tensors, stepper: Stepper) -> Tensors:
    """Formats 1 and 2 knew only the default optimisers and schedule, and stored their tensors by name.

    What they left out is taken from `stepper`, which is that of the same run before its first step.
    """
    if "optimisation.outline" in state:
        return state
    done = int(state["done"])
    optimizers = [optimizer.state_dict() for optimizer in stepper.optimizers]
    for optimizer, own_state in zip(stepper.optimizers, optimizers, strict=True):
        if isinstance(optimizer, LazySGD):
            decay = {"decay": float(state["decay"]), "applied": state["applied"]}
            own_state["state"] = dict.fromkeys(own_state["state"], decay)
        else:
            for key, x in under("adam.", state).items():
                number, name = key.split(".")
                own_state["state"].setdefault(int(number), {})[name] = x
        for group in own_state["param_groups"]:
            group["lr"] = group["initial_lr"] * stepper.model.recipe.rate_factor(done, stepper.steps)
    schedules = [schedule.state_dict() | {"last_epoch": done} for schedule in stepper.schedules]
    return state | flattened([*optimizers, *schedules])
