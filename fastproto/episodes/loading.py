"""Settles what classifies, from a checkpoint, an encoder's name and a model's name, any of which may be missing."""

import dataclasses
import warnings

import torch

from fastproto.data import Vocabulary
from fastproto.data.text import PathLike
from fastproto.episodes.checkpoint import Checkpoint
from fastproto.episodes.inputs import Examples, are_vectors
from fastproto.episodes.options import at_least, usable_device
from fastproto.models import MLMAN, MODELS, PretrainedEncoder, VectorEncoder
from fastproto.models.base_encoder import Encoder
from fastproto.models.pretrained import DEFAULT_ENCODER
from fastproto.models.untrained import UNTRAINED_HEADS, Untrained

MODEL_NAMES = list(dict.fromkeys([*UNTRAINED_HEADS, *MODELS]))


def encoder_for(examples: Examples, name: str | None, **options: object) -> Encoder:
    if not are_vectors(examples):
        return PretrainedEncoder(name or DEFAULT_ENCODER, **options)  # type: ignore[arg-type]
    if name is not None or options.get("finetune"):
        raise ValueError("--encoder and --finetune apply to texts, and these are ready-made vectors")
    return VectorEncoder(len(examples[0].vector))


def set_precision(encoder: Encoder, precision: str | None) -> None:
    """None leaves it as it is."""
    if precision is None:
        return
    if isinstance(encoder, PretrainedEncoder):
        encoder.precision = precision
    elif precision != "float32":
        raise ValueError(f"precision must be float32 unless the encoder is a pretrained one; got {precision!r}")


def settle(
    examples: Examples,
    checkpoint: Checkpoint | PathLike | None,
    encoder: str | None,
    model: str | None,
    shortlist: int | None,
    device: torch.device | str | None,
    precision: str | None = None,
) -> Checkpoint:
    """With neither a checkpoint nor a model, the result is an `Untrained` whose head is still to be chosen."""
    if model is not None and model not in MODEL_NAMES:
        raise ValueError(f"model must be one of {', '.join(MODEL_NAMES)}; got {model!r}")
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint.load(checkpoint, encoder)
    elif checkpoint is not None and encoder is not None:
        raise ValueError("encoder must be None, since the checkpoint is loaded with its own")
    if model not in (None, *UNTRAINED_HEADS) and (checkpoint is None or checkpoint.model.name != model):
        held = "there is no checkpoint" if checkpoint is None else f"the checkpoint holds {checkpoint.model.name}"
        raise ValueError(
            f"the model {model} has to be trained, and {held}; run `fastproto train --model {model}` and pass its "
            f"--checkpoint, or use a head that needs no training: {', '.join(UNTRAINED_HEADS)}"
        )
    if shortlist is not None:
        at_least(1, shortlist=shortlist)
        if checkpoint is None or not isinstance(checkpoint.model, MLMAN) or model in UNTRAINED_HEADS:
            raise ValueError("--shortlist is for mlman alone; the other models search all classes exactly")
    if checkpoint is None:
        checkpoint = Checkpoint(Untrained(encoder_for(examples, encoder), model).eval(), Vocabulary([]))
    elif model is not None and model != checkpoint.model.name:
        checkpoint = dataclasses.replace(checkpoint, model=Untrained(checkpoint.model, model).eval())
    if checkpoint.model.name not in UNTRAINED_HEADS and not checkpoint.training:
        warnings.warn(f"this {checkpoint.model.name} has no record of training, so it may be random", stacklevel=3)
    done, steps = checkpoint.training.get("steps_done"), checkpoint.training.get("steps")
    if done not in (None, steps):
        warnings.warn(f"training stopped after {done} of {steps} steps; `train --resume` finishes it", stacklevel=3)
    if device is not None:
        checkpoint.model.to(usable_device(device))
    set_precision(checkpoint.model.encoder, precision)
    return checkpoint
