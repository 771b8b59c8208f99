"""A new model, fitted to the data that it will be trained on."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from fastproto.data import Vocabulary, WordVectors, read_vectors
from fastproto.data.text import PathLike
from fastproto.episodes.inputs import Examples, are_vectors
from fastproto.episodes.loading import encoder_for
from fastproto.models import CNNEncoder, Model


def build(
    kind: Any,
    examples: Examples,
    shot: int,
    settings: Mapping[str, Any],
    vectors: WordVectors | PathLike | None,
    encoder: str | None,
    finetune: bool,
) -> tuple[Model, Vocabulary]:
    own = inspect.signature(kind).parameters
    for name in settings:
        if name not in own and name not in inspect.signature(CNNEncoder).parameters:
            switches = ", ".join(kind.switches()) or "nothing"
            raise ValueError(f"the model {kind.name} has no setting {name}; it can switch off {switches}")
    implied = {"shots": shot, "freeze_words": vectors is not None}  # random word vectors have to be learnt
    derived: dict[str, Any] = {name: value for name, value in implied.items() if name in own}

    if encoder is not None or are_vectors(examples):
        if vectors is not None:
            raise ValueError("--vectors are word vectors for the CNN, which is not the encoder here")
        if are_vectors(examples) and "word_attention" in own and "word_attention" not in settings:
            logging.getLogger("fastproto").info("word attention is off, since ready-made vectors have no tokens")
            derived["word_attention"] = False
        rest = dict(settings)
        source = encoder_for(examples, encoder, finetune=finetune, max_length=rest.pop("max_length", None))
        return kind(source, **derived | rest), Vocabulary([])

    if finetune:
        raise ValueError("--finetune needs --encoder; the CNN is always trained")
    if vectors is not None and not isinstance(vectors, WordVectors):
        vectors = read_vectors(vectors)
    vocabulary = Vocabulary.from_examples(examples) if vectors is None else vectors.vocabulary
    if examples[0].head is None:
        derived["position_dim"] = 0
    if vectors is not None:
        derived["word_dim"] = vectors.vectors.shape[1]
    model = kind(len(vocabulary), **{**derived, **settings})
    if vectors is not None:
        model.encoder.words.weight.detach().copy_(vectors.vectors)
    return model, vocabulary
