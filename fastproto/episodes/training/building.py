"""The model of a run: the user's own, or a new one that is fitted to the data."""

import logging
from pathlib import Path
from typing import Any

from torch import nn

from fastproto.arguments import argument
from fastproto.data import Vocabulary, WordVectors, read_vectors
from fastproto.data.examples import IMAGES, TEXTS, Examples, kind_of
from fastproto.data.limits import check_memory
from fastproto.episodes.training.run_folder import stored_descriptions
from fastproto.models import HEADS, MODELS, Model
from fastproto.models.encoders.images import DEFAULT_IMAGE_ENCODER
from fastproto.models.registry import (
    CNN_SETTINGS,
    Blueprint,
    brings_own_encoder,
    check_model_argument,
    construct,
    parameters_of,
)
from fastproto.scoring.resolving import encoder_for
from fastproto.settings.training import TrainingConfig

_BYTES_A_POSITION = 80  # two tables, each with two rows of five float32 numbers


def blueprint_of(model: Any) -> Blueprint:
    """Looks a name up. A name of both a model and a head stands for the model."""
    check_model_argument(model)
    if isinstance(model, str):
        return MODELS.get(model) or HEADS[model]
    return model


def build_model(model: Any, examples: Examples, config: TrainingConfig) -> Model:
    """`model` is the argument of `train`."""
    blueprint = blueprint_of(model)
    if isinstance(blueprint, Model) or brings_own_encoder(blueprint):
        config.refuse_given(
            ["vectors", "encoder", "finetune", "pooling", "settings"], "the model has its encoder already"
        )
        return blueprint if isinstance(blueprint, Model) else construct(blueprint, None, {})
    settings = _settings_for(blueprint, config)
    if config.encoder is not None or kind_of(examples) != TEXTS:
        built = _build_on_other_encoder(blueprint, examples, settings, config)
    else:
        built = _build_on_cnn(blueprint, examples, settings, config)
    if isinstance(model, str):
        built.name = model
    return built


def _settings_for(blueprint: Blueprint, config: TrainingConfig) -> dict[str, Any]:
    """The user's settings, over those that the run implies."""
    parameters = parameters_of(blueprint)
    for name in config.settings or {}:
        if name not in parameters and name not in CNN_SETTINGS:
            title = getattr(blueprint, "name", None) or getattr(blueprint, "__name__", type(blueprint).__name__)
            ablations = ", ".join(getattr(blueprint, "ablations", ())) or "nothing"
            raise ValueError(f"the model {title} has no setting {name}; it can switch off {ablations}")
    # Random word vectors have to be learnt.
    implied = {"shots": config.support_size, "freeze_words": config.vectors is not None}
    return {**{name: value for name, value in implied.items() if name in parameters}, **(config.settings or {})}


def _build_on_other_encoder(
    blueprint: Blueprint, examples: Examples, settings: dict[str, Any], config: TrainingConfig
) -> Model:
    if config.vectors is not None:
        raise ValueError(f"{argument('vectors')} are word vectors for the CNN, which is not the encoder here")
    kind = kind_of(examples)
    if kind != TEXTS and "word_attention" in parameters_of(blueprint) and "word_attention" not in settings:
        logging.getLogger("fastproto").info(f"word attention is off, since {kind} have no tokens")
        settings["word_attention"] = False
    max_length = settings.pop("max_length", None)
    options = {"finetune": config.finetune, "max_length": max_length}
    if kind != TEXTS:
        config.refuse_given(["pooling"], f"these are {kind}")
        options |= _image_encoder_of_resumed_run(config) if kind == IMAGES else {}
    elif isinstance(config.encoder, nn.Module):
        options["pooling"] = None if config.pooling == "own" else config.pooling
    else:
        options["pooling"] = "entities" if config.finetune and examples[0].head is not None else "own"
        options |= _encoder_of_resumed_run(config)
        options["pooling"] = config.pooling or options["pooling"]
    return construct(blueprint, encoder_for(examples, config.encoder, **options), settings)


def _encoder_of_resumed_run(config: TrainingConfig) -> dict[str, Any]:
    """A resumed run keeps the settings that its encoder began with, and its revision even if the hub has moved on."""
    encoders = _stored_encoders(config, "pretrained")
    for encoder in encoders:
        if encoder["name"] == config.encoder:
            return {name: encoder[name] for name in ("pooling", "whole_pipeline", "revision", "fingerprint")}
    return {name: encoders[0][name] for name in ("pooling", "whole_pipeline")} if encoders else {}


def _image_encoder_of_resumed_run(config: TrainingConfig) -> dict[str, Any]:
    for encoder in _stored_encoders(config, "images"):
        if encoder["name"] == (config.encoder or DEFAULT_IMAGE_ENCODER):
            return {name: encoder[name] for name in ("revision", "fingerprint")}
    return {}


def _stored_encoders(config: TrainingConfig, kind: str) -> list[dict[str, Any]]:
    runs = stored_descriptions(Path(config.out)) if config.resume and config.out is not None else []
    return [run["encoder"] for run in runs if run["encoder"]["kind"] == kind]


def _build_on_cnn(blueprint: Blueprint, examples: Examples, settings: dict[str, Any], config: TrainingConfig) -> Model:
    if config.finetune:
        raise ValueError(f"{argument('finetune')} needs {argument('encoder')}; the CNN is always trained")
    config.refuse_given(["pooling"], f"it is for a pretrained {argument('encoder')}")
    sizes = {}
    if examples[0].head is None:
        sizes["position_dim"] = 0
    else:
        needed = _BYTES_A_POSITION * settings.get("max_length", 0)
        check_memory(needed, "the position embeddings", f"lower {argument('max_length')}")
    vectors = config.vectors
    if vectors is not None and not isinstance(vectors, WordVectors):
        vectors = read_vectors(vectors)
    vocabulary = Vocabulary.from_examples(examples) if vectors is None else vectors.vocabulary
    if vectors is not None:
        sizes["word_dim"] = vectors.vectors.shape[1]
    model = construct(blueprint, None, {**sizes, **settings, "vocabulary_size": len(vocabulary)})
    model.encoder.use_vocabulary(vocabulary)
    if vectors is not None:
        model.get_parameter("encoder.words.weight").detach().copy_(vectors.vectors)
    return model
