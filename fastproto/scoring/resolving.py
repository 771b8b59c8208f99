"""Chooses the model from the `checkpoint`, `encoder` and `model` arguments, any of which may be missing."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fastproto.arguments import argument, check_at_least
from fastproto.checkpoint import Checkpoint
from fastproto.data.examples import IMAGES, TEXTS, Examples, kind_of
from fastproto.data.source import PathLike
from fastproto.devices import usable_device
from fastproto.models import HEADS, Encoder, Model, PretrainedEncoder, VectorEncoder
from fastproto.models.encoders.images import DEFAULT_IMAGE_ENCODER, ImageEncoder
from fastproto.models.encoders.language import default_encoder_for
from fastproto.models.encoders.vectors import as_encoder
from fastproto.models.registry import Blueprint, brings_own_encoder, check_model_argument, construct, parameters_of
from fastproto.models.through_forward import for_scoring
from fastproto.models.untrained import Untrained

Source = Checkpoint | nn.Module | PathLike  # of a trained model


@dataclass(frozen=True)
class ModelChoice:
    """The arguments that say which model to score with, and where. `EvaluationConfig` explains them."""

    checkpoint: Source | None = None
    encoder: str | nn.Module | None = None
    model: Blueprint = None
    shortlist: int | None = None
    device: torch.device | str | None = None
    precision: str | None = None

    @classmethod
    def of(cls, holder: Any) -> "ModelChoice":
        """From anything that has these among its attributes."""
        return cls(*(getattr(holder, field.name) for field in dataclasses.fields(cls)))

    def resolve(self, examples: Examples, finetune: bool = False) -> Checkpoint:
        """With neither a checkpoint nor a model, the result has an `Untrained` whose head is still to be chosen.

        With `finetune`, that has a new and trainable copy of a pretrained encoder.
        """
        name = self.model if isinstance(self.model, str) else None
        own = None if isinstance(self.model, str) else self.model
        if finetune and (self.checkpoint is not None or own is not None):
            raise ValueError(
                f"{argument('finetune')} tunes a pretrained encoder, and takes no trained model or own head"
            )
        if finetune and len(examples) and kind_of(examples) == IMAGES:
            raise ValueError(
                f"a classifier cannot tune an encoder of images; train one with {argument('finetune')}, and pass its "
                f"{argument('checkpoint')}"
            )
        if self.model is not None:
            check_model_argument(self.model)
        if isinstance(self.checkpoint, nn.Module | Checkpoint) and own is not None:
            raise ValueError("a model was given twice, as checkpoint and as model")
        if isinstance(self.checkpoint, nn.Module):
            source = Checkpoint(_own_model(examples, self.checkpoint, self.encoder))
        elif self.checkpoint is not None:
            source = _loaded(self.checkpoint, self.encoder, own)
        elif own is not None:
            source = Checkpoint(_own_model(examples, own, self.encoder))
        else:
            _check_needs_no_training(name, "there is no checkpoint")
            _check_shortlist(self.shortlist, None)  # before an encoder is downloaded
            source = Checkpoint(_untrained(encoder_for(examples, self.encoder, finetune=finetune), name))
        if name is not None and name != source.model.name:
            _check_needs_no_training(name, f"the checkpoint holds {source.model.name}")
            source = dataclasses.replace(source, model=_untrained(source.model, name))
        _check_shortlist(self.shortlist, source.model)
        place(source.model, self.device, self.precision)
        return source


def encoder_for(examples: Examples, encoder: str | nn.Module | None, **options: Any) -> Encoder:
    """The given module, or the pretrained encoder of that name, or the one for ready-made vectors."""
    if isinstance(encoder, nn.Module):
        if any(options.values()):
            raise ValueError("finetune, pooling and max_length apply to an encoder that is given by its name")
        return as_encoder(encoder)
    if kind_of(examples) == IMAGES:
        if options.pop("max_length", None) is not None:
            raise ValueError(f"{argument('max_length')} applies to texts, and these are images")
        return ImageEncoder(encoder or DEFAULT_IMAGE_ENCODER, **options)
    if kind_of(examples) == TEXTS:
        return PretrainedEncoder(encoder or default_encoder_for(examples), **options)
    if encoder is not None or options.get("finetune"):
        raise ValueError(
            f"{argument('encoder')} and {argument('finetune')} apply to texts and images, not to ready-made vectors"
        )
    return VectorEncoder(np.shape(examples[0].vector)[-1])


def place(model: Model, device: torch.device | str | None, precision: str | None) -> None:
    """None leaves either as it is."""
    if device is not None:
        model.to(usable_device(device))
    if precision is not None:
        model.encoder.set_precision(precision)


def _loaded(checkpoint: Checkpoint | PathLike, encoder: str | nn.Module | None, own: Blueprint) -> Checkpoint:
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint.load(checkpoint, encoder, own)
    elif encoder is not None:
        raise ValueError("encoder must be None, since the checkpoint is loaded with its own")
    training = checkpoint.training
    if not training and checkpoint.model.name not in HEADS and _has_weights(checkpoint.model):
        warnings.warn(f"this {checkpoint.model.name} has no record of training, so it may be random", stacklevel=4)
    if training.get("steps_done") not in (None, training.get("steps")):
        warnings.warn(
            f"training stopped after {training['steps_done']} of {training.get('steps')} steps; train with "
            f"{argument('resume', True)} finishes it",
            stacklevel=4,
        )
    return checkpoint


def _own_model(examples: Examples, own: Blueprint, encoder: str | nn.Module | None) -> Model:
    """The user's model, or their head on an encoder. One that is built here from its class must have no weights."""
    if isinstance(own, Model):
        if encoder is not None:
            raise ValueError("encoder must be None, since the model has its own")
        return own
    is_built = isinstance(own, nn.Module)
    if is_built or "shots" not in parameters_of(own):
        model = construct(own, None if brings_own_encoder(own) else encoder_for(examples, encoder), {})
        if is_built or not _has_weights(model):
            return model
    raise _has_to_be_trained(own.__name__, "there is no checkpoint")


def _untrained(source: Encoder | Model, head: str | None) -> Untrained:
    model = Untrained(source, head).eval()
    if model.source is not None and (model.takes_maps or model.source.takes_maps):
        model = Untrained(model.encoder, head).eval()
    if _has_weights(model.head) and not getattr(model.head, "works_untrained", False):
        raise _has_to_be_trained(model.name, "no checkpoint of it is given")
    return model


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _check_needs_no_training(name: str | None, situation: str) -> None:
    if name is not None and (name not in HEADS or "shots" in parameters_of(HEADS[name])):
        raise _has_to_be_trained(name, situation)


def _has_to_be_trained(name: str, situation: str) -> ValueError:
    return ValueError(
        f"the model {name} has to be trained, and {situation}; train it and pass its {argument('checkpoint')}, or use "
        "a head that needs no training, such as proto or subspace"
    )


def _check_shortlist(shortlist: int | None, model: Model | None) -> None:
    if shortlist is None:
        return
    check_at_least(1, shortlist=shortlist)
    if model is None or not for_scoring(model).takes_shortlist:
        raise ValueError(f"{argument('shortlist')} is for mlman alone; the other models search all classes exactly")
