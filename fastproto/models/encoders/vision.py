"""Loads a Hugging Face model of images, without running its code or unpickling anything."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.arguments import argument
from fastproto.data.writing import naming_if_full
from fastproto.models.encoders import hub
from fastproto.models.encoders.loading import without_loading_bars

_SETTINGS_FILES = ("config.json", "preprocessor_config.json")


class VisionModel(NamedTuple):
    """This is no module, so that a frozen model stays out of its encoder's `state_dict`."""

    network: Any
    processor: Any
    revision: str | None
    fingerprint: str  # of its weights and settings
    dim: int = 0

    def pixels(self, image: Any) -> Tensor:
        """A Pillow image, resized and scaled as the model expects: (3, height, width)."""
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0]

    def features(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's vector (M, D), and its patches (M, T, D) without the class token and the registers."""
        output = self.network(pixel_values=pixels)
        states = output.last_hidden_state
        extra_tokens = 0
        if states.dim() == 4:  # of a convolutional network
            states = states.flatten(2).mT
        elif isinstance(side := getattr(self.network.config, "patch_size", None), int):
            extra_tokens = max(0, states.shape[1] - (pixels.shape[-2] // side) * (pixels.shape[-1] // side))
        pooled = getattr(output, "pooler_output", None)
        # A pooler with weights, as ViT has, is mostly absent from a model's files.
        has_own_weights = any(name.startswith("pooler.") for name, _ in self.network.named_parameters())
        if pooled is None or has_own_weights:
            pooled = states[:, 0] if extra_tokens else states.mean(1)
        return pooled.flatten(1), states[:, extra_tokens:]

    @torch.no_grad()
    def probe(self) -> Tensor:
        """The vector of one fixed image, on the CPU."""
        from PIL import Image

        pixels = self.pixels(Image.radial_gradient("L").convert("RGB"))
        return self.features(pixels.unsqueeze(0).to(next(self.network.parameters()).device))[0].cpu()

    def save(self, folder: str) -> None:
        if not hasattr(self.network, "save_pretrained"):
            raise ValueError("it is only a part of a model")
        self.network.save_pretrained(folder)
        self.processor.save_pretrained(folder)


def find(name: str, revision: str | None, fingerprint: str | None) -> VisionModel:
    """With a `fingerprint`, it is the version that has it, even if the hub has moved on."""
    if fingerprint is None:
        return _load(name, hub.locate(name, revision))
    errors = []
    for place in hub.places_to_look(name, revision):
        try:
            if (found := _load(name, place)).fingerprint == fingerprint:
                return found
            raise ValueError(
                f"the encoder {name!r} differs from the one that this model was made with; {argument('encoder')} "
                "names that one"
            )
        except ValueError as error:  # the cache may hold only a part of this version
            errors.append(error)
    raise errors[0]


def _load(name: str, place: hub.Place) -> VisionModel:
    from transformers import AutoImageProcessor, AutoModel

    source = place.repository if place.on_hub else str(place.folder)
    options: dict[str, Any] = {"trust_remote_code": False}
    if place.on_hub:
        options |= {"revision": place.commit, "cache_dir": place.in_cache["cache_dir"]}
    try:
        _check_files(place)
        settings = [json.loads(place.read(Path(file))) for file in _SETTINGS_FILES]
        with without_loading_bars(), naming_if_full(place.folder), torch.random.fork_rng([]):
            processor = AutoImageProcessor.from_pretrained(source, **options)
            network, report = AutoModel.from_pretrained(
                source, use_safetensors=True, dtype="float32", output_loading_info=True, **options
            )
        missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
        if missing:  # transformers makes them up
            raise ValueError(f"{len(missing)} of its weights are missing from its files, such as {missing[0]}")
        network = getattr(network, "vision_model", network).eval()  # CLIP has a half for texts too
        for key in report["missing_keys"]:
            network.get_parameter(key).detach().zero_()
        found = VisionModel(network, processor, place.commit, _fingerprint(network, settings))
        return found._replace(dim=_checked_dim(found))
    except Exception as error:  # a damaged folder can raise anything
        reason = " ".join(str(error).split())[:300]
        raise ValueError(f"the encoder {name!r} cannot be loaded as a model of images: {reason}") from None


def _check_files(place: hub.Place) -> None:
    for file in _SETTINGS_FILES:
        if not place.has(Path(file)):
            raise ValueError(f"it has no {file}")
    if place.has(Path("adapter_config.json")):
        raise ValueError("it is an adapter; merge it into its model")
    if not any(place.has(Path(file)) for file in ("model.safetensors", "model.safetensors.index.json")):
        raise ValueError("it has no weights in safetensors, and a pickle is never opened")


@torch.no_grad()
def _checked_dim(model: VisionModel) -> int:
    from PIL import Image

    wide, tall = (model.pixels(Image.new("RGB", size)) for size in [(48, 32), (32, 48)])
    if wide.shape != tall.shape:
        raise ValueError("it does not bring all images to one size")
    vectors, maps = model.features(wide.unsqueeze(0))
    if vectors.shape[-1] != maps.shape[-1]:
        raise ValueError("its pooled vector and its patches differ in size")
    return vectors.shape[-1]


def _fingerprint(network: Any, settings: list[Any]) -> str:
    """The weights' names and order are left out, since they change between versions of transformers."""
    tensors = [x.contiguous() for x in network.state_dict().values() if x.is_floating_point()]
    weights = sorted({hashlib.sha256(x.numpy().data).hexdigest() for x in tensors})
    return hashlib.sha256(json.dumps([weights, settings], sort_keys=True).encode()).hexdigest()[:24]
