"""Describes a model as plain data, and builds it again from that."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from fastproto.arguments import argument
from fastproto.checkpoint.errors import CheckpointError, ModelNeededError, reporting_damage
from fastproto.checkpoint.folder import Tensors
from fastproto.checkpoint.structure import class_name, first_difference, is_fastprotos, structure_of
from fastproto.data.source import PathLike
from fastproto.models import HEADS, MODELS, Encoder, Model
from fastproto.models.encoders.base import ENCODERS
from fastproto.models.encoders.vectors import as_encoder
from fastproto.models.registry import CNN_SETTINGS, Blueprint, brings_own_encoder, construct, parameters_of
from fastproto.models.untrained import Untrained

Description = dict[str, Any]


def stored_part(model: Model) -> Model | Encoder:
    """What has the weights. A head that needs no training is stored as its name alone."""
    if isinstance(model, Untrained):
        return model.encoder if model.source is None else model.source
    return model


def describe_model(model: Model) -> Description:
    part = stored_part(model)
    description: Description = {"model": None, "settings": None, "built_with": None}
    if isinstance(part, Model):
        description = {"model": part.name, "settings": part.settings, "built_with": part.built_with}
    if isinstance(model, Untrained):
        description["head"] = None if model.head_undecided else model.name
    description["encoder"] = {"kind": model.encoder.kind, **model.encoder.settings}
    description["structure"] = structure_of(part)
    return description


def rebuild_model(
    where: PathLike, description: Description, weights: Tensors, encoder: str | nn.Module | None, given: Blueprint
) -> Model:
    """The model that was saved, or an error. `given` is the user's model, or what it can be built from, or None."""
    if isinstance(given, Model):
        if encoder is not None:
            raise ValueError(f"{argument('encoder')} must be None, since the model has its own")
        part: Model | Encoder = given
    else:
        with torch.random.fork_rng([]):  # the first weights are thrown away, and must not move the caller's generator
            part = _new_part(where, description, encoder, given)
    with reporting_damage(where):
        check_fits(where, description, weights, part, is_given=given is not None or isinstance(encoder, nn.Module))
        is_empty = any(x.is_meta for x in part.parameters())
        part.load_state_dict({name: x.clone() for name, x in weights.items()}, assign=is_empty)
        if "head" not in description and isinstance(part, Model):
            return part.eval()
        if description["head"] is not None and description["head"] not in HEADS:
            raise CheckpointError(f"{where} uses the head {description['head']!r}; register it before loading")
        return Untrained(part, description["head"]).eval()


def check_fits(
    where: PathLike, description: Description, weights: Tensors, part: Model | Encoder, is_given: bool
) -> None:
    """Raises unless `part` has the stored structure, and a place of the right shape for each weight."""
    (part.encoder if isinstance(part, Model) else part).recognise(description["encoder"])
    difference = first_difference(description["structure"], structure_of(part))
    if difference and not is_given:
        raise _needs_model(where, difference)
    difference = difference or _first_misfit(weights, part.state_dict())
    if difference and not is_given:
        raise ValueError(difference)
    if difference:
        raise CheckpointError(f"{where} holds another model than the one given: {difference}")


def _first_misfit(weights: Tensors, places: Tensors) -> str | None:
    for name in dict.fromkeys([*weights, *places]):
        if name not in weights or name not in places:
            return f"it has {'a' if name in weights else 'no'} weight {name}"
        if weights[name].shape != places[name].shape:
            return f"its {name} has the shape {tuple(weights[name].shape)}, not {tuple(places[name].shape)}"
    return None


def _needs_model(where: PathLike, reason: str) -> CheckpointError:
    return ModelNeededError(f"{where} holds a model that fastproto cannot build by itself: {reason}")


def _new_part(
    where: PathLike, description: Description, encoder: str | nn.Module | None, given: Blueprint
) -> Model | Encoder:
    with reporting_damage(where):
        name = description["model"]
        blueprint = given if given is not None or name is None else _registered(where, description)
        settings = _settings_for(blueprint, description)
    if brings_own_encoder(blueprint):
        return construct(blueprint, None, {})
    if name is None:
        return _new_encoder(where, description, encoder)
    builds_cnn = "vocabulary_size" in settings and encoder is None
    built_encoder = None if builds_cnn else _new_encoder(where, description, encoder)
    # Our own models are built empty, so that nothing is allocated on the settings' word alone. A user's may hold
    # tensors that are not among its weights.
    is_ours = not isinstance(blueprint, nn.Module) and is_fastprotos(blueprint)
    try:
        with reporting_damage(where) if is_ours else nullcontext(), torch.device("meta") if is_ours else nullcontext():
            model = construct(blueprint, built_encoder, settings)
    except TypeError as error:
        raise CheckpointError(f"cannot build the model of {where} from its class ({error}); pass the model") from None
    model.name = name
    return model


def _registered(where: PathLike, description: Description) -> Blueprint:
    """The registered model or head that the checkpoint names."""
    name = description["model"]
    classes = {path: module["class"] for path, module in description["structure"].items()}
    if classes[""] != class_name(Model):
        if name not in MODELS:
            raise _needs_model(where, f"it is a {classes['']}")
        return MODELS[name]
    by_class = {class_name(head): head for head in HEADS.values() if isinstance(head, type)}
    blueprint = HEADS.get(name) or by_class.get(classes["head"])
    if blueprint is None:
        raise _needs_model(where, f"its head is a {classes['head']}")
    return blueprint


def _settings_for(blueprint: Blueprint, description: Description) -> dict[str, Any]:
    """Those that the model was built with. If its user built it, they are the recorded ones that its class takes."""
    if description["built_with"] is not None:
        return _arguments_of_head(blueprint, description) | dict(description["built_with"])
    settings = dict(description["settings"] or {})
    if blueprint is None:
        return settings
    taken = [*parameters_of(blueprint), *(CNN_SETTINGS if "vocabulary_size" in settings else ())]
    return _arguments_of_head(blueprint, description) | {name: x for name, x in settings.items() if name in taken}


def _arguments_of_head(blueprint: Blueprint, description: Description) -> dict[str, Any]:
    """A registered head that its user built has its arguments in the structure alone."""
    if not isinstance(blueprint, type) or blueprint not in HEADS.values():
        return {}
    recorded = description["structure"].get("head", {})
    return {name: recorded[name] for name in parameters_of(blueprint) if name in recorded}


def _new_encoder(where: PathLike, description: Description, given: str | nn.Module | None) -> Encoder:
    if isinstance(given, nn.Module):
        return as_encoder(given)
    with reporting_damage(where):
        settings = dict(description["encoder"])
        kind = settings.pop("kind")
        if kind not in ENCODERS:
            structure = description["structure"]
            stored = structure.get("encoder.module") or structure.get("encoder") or structure[""]
            reason = f"its encoder is a {stored['class']}"
            if description["model"] is None:
                raise CheckpointError(f"{where} cannot be loaded by itself: {reason}. Pass a new one as encoder=")
            raise _needs_model(where, reason)
    if given is not None:
        if "name" not in settings:
            raise ValueError(f"{where} was not made with a pretrained encoder, so {argument('encoder')} does not apply")
        settings["name"] = given
    # A pretrained encoder that is missing or has changed says so itself, and that is no damage.
    with reporting_damage(where, (TypeError,)) if "name" in settings else reporting_damage(where):
        return ENCODERS[kind](**settings)
