"""Tells whether a pretrained model is the one that a checkpoint or a classifier was made with.

A fingerprint describes what was loaded, whichever files it came from. It is a hash of the weights and the tokenizer,
and then a few numbers from one text's vector, which stand for all the settings. Those are compared with a tolerance,
since processors round differently. Earlier releases stored a hash of the files, which has no numbers.
"""

import hashlib
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from fastproto.arguments import argument
from fastproto.models.encoders import hub
from fastproto.models.encoders.loading import load
from fastproto.models.encoders.pipeline import Pipeline

_TOLERANCE = 1e-4
_HASHED_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]
_UNHASHED_FILES = ["onnx/*", "openvino/*", "coreml/*", ".*"]


class Found(NamedTuple):
    place: hub.Place
    pipeline: Pipeline
    fingerprint: str

    def matches(self, stored: str) -> bool:
        if _is_of_files(stored):
            return stored == _hash_of_files(self.place.folder)
        (digest, *numbers), (stored_digest, *stored_numbers) = self.fingerprint.split(), stored.split()
        if digest != stored_digest or len(numbers) != len(stored_numbers):
            return False
        return all(abs(float(a) - float(b)) <= _TOLERANCE for a, b in zip(numbers, stored_numbers, strict=True))


def find(name: str, revision: str | None, stored: str | None, whole_pipeline: bool) -> Found:
    """The model, loaded. If a fingerprint is `stored`, it is the version that has it, even if the hub has moved on."""

    def loaded(place: hub.Place) -> Found:
        pipeline = load(name, place, whole_pipeline)
        return Found(place, pipeline, fingerprint_of(pipeline))

    if stored is None:
        return loaded(hub.locate(name, revision))
    differs = ValueError(
        f"the encoder {name!r} differs from the one that this model was made with; {argument('encoder')} names that one"
    )
    errors = []
    for place in hub.places_to_look(name, revision):
        try:
            if not _is_of_files(stored):
                if (found := loaded(place)).matches(stored):
                    return found
            elif stored == _hash_of_files(_downloaded(place)):
                return loaded(hub.Place(place.folder, place.repository))
            elif revision is not None and place.commit == revision and _was_loaded_whole(place):
                return loaded(place)
            errors.append(differs)
        except ValueError as error:  # the cache may hold only a part of this version
            errors.append(error)
    raise errors[0]


def fingerprint_of(pipeline: Pipeline) -> str:
    """The weights' names and order are left out, since they change between versions of the libraries."""
    weights = {hashlib.sha256(x.detach().contiguous().numpy().data).hexdigest() for x in pipeline.network.parameters()}
    vocabulary = pipeline.tokenizer.get_vocab() if hasattr(pipeline.tokenizer, "get_vocab") else []
    words = sorted(vocabulary.items()) if isinstance(vocabulary, dict) else list(vocabulary)
    vector = pipeline.probe().double()
    digest = hashlib.sha256(json.dumps([sorted(weights), words, len(vector)]).encode()).hexdigest()[:24]
    directions = torch.outer(torch.arange(1, 5), torch.arange(len(vector)) ** 2).double().cos()
    numbers = [math.log1p(vector.norm()), *(directions @ torch.nn.functional.normalize(vector, dim=0)).tolist()]
    return " ".join([digest, *(f"{number:.5f}" for number in numbers)])


def _is_of_files(fingerprint: str) -> bool:
    return " " not in fingerprint


def _downloaded(place: hub.Place) -> Path:
    """The folder, with all the files that earlier releases hashed."""
    if place.on_hub:
        from huggingface_hub import snapshot_download

        patterns = {"allow_patterns": _HASHED_FILES, "ignore_patterns": _UNHASHED_FILES}
        with suppress(OSError):
            snapshot_download(**place.in_cache, **patterns)
    return place.folder


def _was_loaded_whole(place: hub.Place) -> bool:
    """Whether sentence-transformers filled the cache. Another library leaves out the modules, such as the pooling."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(filename="modules.json", **place.in_cache) is not None


def _hash_of_files(folder: Path) -> str:
    digest = hashlib.sha256()
    patterns = [depth + kind for depth in ("", "*/") for kind in _HASHED_FILES]
    found = {path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern)}
    for path in sorted(path for path in found if not any(map(path.match, _UNHASHED_FILES))):
        digest.update(path.as_posix().encode())
        with (folder / path).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:24]
