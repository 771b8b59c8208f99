"""Loads a Hugging Face model whole, without running its code or unpickling anything."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fastproto.data.writing import naming_if_full
from fastproto.models.encoders.hub import Place
from fastproto.models.encoders.pipeline import Pipeline

_TRANSFORMER = "sentence_transformers.models.Transformer"
_OPTIONS = {"use_safetensors": True, "dtype": "float32"}


def load(name: str, place: Place, whole_pipeline: bool) -> Pipeline:
    """sentence-transformers downloads the files that it needs. A model that states no pooling gets the mean."""
    from sentence_transformers import SentenceTransformer

    try:
        modules = _modules_of(place)
        for path, kind in modules:
            _check_is_safe(place, path, kind)
        source = place.repository if place.on_hub else str(place.folder)
        with without_loading_bars(), naming_if_full(place.folder):
            network = SentenceTransformer(
                source,
                revision=place.commit if place.on_hub else None,
                cache_folder=place.in_cache["cache_dir"] if place.on_hub else None,
                device="cpu",
                trust_remote_code=False,
                model_kwargs=dict(_OPTIONS),
            )
            pipeline = Pipeline(network.eval(), whole_pipeline)
            _check_is_complete(pipeline, [place.folder / path for path, kind in modules if _is_transformer(kind)])
    except Exception as error:  # a damaged folder can raise anything
        raise ValueError(f"the encoder {name!r} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
    return pipeline


def _modules_of(place: Place) -> list[tuple[Path, str]]:
    """Each module's folder and class, with those of a router's routes."""
    if not place.has(Path("modules.json")):
        return [(Path(), _TRANSFORMER)]
    modules = [(Path(module["path"]), module["type"]) for module in json.loads(place.read(Path("modules.json")))]
    for path, kind in modules:  # it grows
        if kind.endswith((".Router", ".Asym")):
            file = path / ("router_config.json" if place.has(path / "router_config.json") else "config.json")
            modules += [(path / route, kind) for route, kind in json.loads(place.read(file))["types"].items()]
        if len(modules) > 1000:
            raise ValueError("its routers contain each other")
    return modules


def _is_transformer(kind: str) -> bool:
    return kind.endswith(".Transformer")


def _check_is_safe(place: Place, path: Path, kind: str) -> None:
    if not kind.startswith("sentence_transformers."):
        raise ValueError(f"it needs code of its own, {kind}")
    safe = ["model.safetensors", *["model.safetensors.index.json", "adapter_model.safetensors"] * _is_transformer(kind)]
    pickles = ["pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"]
    has_pickle = any(place.has(path / file) for file in pickles)
    has_pickled_adapter = place.has(path / "adapter_model.bin") and not place.has(path / "adapter_model.safetensors")
    if has_pickled_adapter or (has_pickle and not any(place.has(path / file) for file in safe)):
        raise ValueError("its weights are a pickle, which is never opened; convert them to safetensors")


@torch.no_grad()
def _check_is_complete(pipeline: Pipeline, folders: list[Path]) -> None:
    """transformers makes up what a model's files lack. Only BERT's pooler, which is seldom used, may be left out."""
    tokenizer = pipeline.tokenizer
    if hasattr(tokenizer, "all_special_tokens") and len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
        raise ValueError("its tokenizer's vocabulary is missing")
    models = [module.auto_model for module in pipeline.network.modules() if type(module).__name__ == "Transformer"]
    for model, folder in zip(models, folders, strict=True):
        missing = _missing_weights(model, folder)
        for weight in missing.values():
            weight.fill_(torch.nan)
        if missing and (any("pooler" not in name for name in missing) or pipeline.probe().isnan().any()):
            raise ValueError(f"{len(missing)} of its weights are missing from its files, such as {next(iter(missing))}")
        for weight in missing.values():
            weight.zero_()


def _missing_weights(model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """sentence-transformers does not pass on which they were, so the files are opened once more."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it has just given this report
    try:
        with torch.random.fork_rng([]):
            _, report = type(model).from_pretrained(folder, config=model.config, output_loading_info=True, **_OPTIONS)
    finally:
        logger.setLevel(level)
    return {name: weight for name, weight in model.named_parameters() if name in report["missing_keys"]}


@contextmanager
def without_loading_bars() -> Iterator[None]:
    """The bars of downloads stay as they are."""
    from huggingface_hub import utils
    from transformers.utils import logging as transformers_logging

    had_bars = transformers_logging.is_progress_bar_enabled()
    restore_download_bars = (
        utils.disable_progress_bars if utils.are_progress_bars_disabled() else utils.enable_progress_bars
    )
    if had_bars:
        transformers_logging.disable_progress_bar()  # this and its opposite switch the hub's bars too
        restore_download_bars()
    try:
        yield
    finally:
        if had_bars:
            transformers_logging.enable_progress_bar()
            restore_download_bars()
