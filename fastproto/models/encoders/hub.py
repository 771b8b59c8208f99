"""Finds a Hugging Face model, hashes it, and loads it without running its code or unpickling anything."""

import functools
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fastproto.arguments import argument

_WANTED = ["*.json", "*.txt", "*.model", "*.safetensors"]
_UNWANTED = ["onnx/*", "openvino/*", "coreml/*", ".*"]
_MISSING = (
    "a pretrained encoder needs an extra: pip install 'fastproto-torch[encoders]', or '.[encoders]' in a checkout"
)


class Found(NamedTuple):
    folder: Path  # for a model from the hub, its name is the commit
    fingerprint: str


def find(name: str, revision: str | None, wanted: str | None) -> Found:
    """The model's files. If a fingerprint is `wanted`, they are those that have it, even if the hub has moved on."""
    for folder in [locate(name, revision)] if wanted is None else _places_to_look(name, revision):
        found = Found(folder, fingerprint(folder))
        if wanted in (None, found.fingerprint):
            return found
    raise ValueError(
        f"the encoder {name!r} differs from the one that this model was made with; {argument('encoder')} names that one"
    )


def _places_to_look(name: str, revision: str | None) -> Iterator[Path]:
    if revision is not None and not os.path.isdir(name):
        for ask_hub in (False, True):
            with suppress(ValueError):
                yield locate(name, revision, ask_hub)
    latest = locate(name)
    yield latest
    if not os.path.isdir(name):
        yield from sorted(latest.parent.iterdir())  # the other revisions that were downloaded


def locate(name: str, revision: str | None = None, ask_hub: bool = True) -> Path:
    """A folder, or a model on the hub. A name with no owner is looked for among sentence-transformers' first."""
    if os.path.isdir(name):
        return Path(name)
    try:
        from huggingface_hub import snapshot_download, try_to_load_from_cache
    except ImportError:
        raise ValueError(_MISSING) from None
    reason = ""
    # The hub comes first, since another library may have left a copy without the pooling.
    for local in (False, True) if ask_hub else (True,):
        for repository in [name] if "/" in name else [f"sentence-transformers/{name}", name]:
            options: dict[str, Any] = {"allow_patterns": _WANTED, "ignore_patterns": _UNWANTED, "revision": revision}
            try:
                is_downloaded = try_to_load_from_cache(repository, "config.json", revision=revision)
                with _without_download_bars() if is_downloaded else nullcontext():
                    return Path(snapshot_download(repository, local_files_only=local, **options))
            except Exception as error:  # each version of the client, and of its HTTP library, has errors of its own
                reason = reason or str(error).strip().split("\n")[0][:200]
    raise ValueError(f"the encoder {name!r} is neither a folder nor a model that can be downloaded ({reason})")


@functools.cache
def tokenizer_of(name: str) -> Any:
    """The `tokenizers.Tokenizer` of a model on the hub, without its weights."""
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from tokenizers import Tokenizer
    except ImportError:
        raise ValueError(_MISSING) from None
    try:
        cached = try_to_load_from_cache(name, "tokenizer.json")
        tokenizer = Tokenizer.from_file(cached if isinstance(cached, str) else hf_hub_download(name, "tokenizer.json"))
    except Exception as error:
        raise ValueError(f"the encoder {name!r} cannot be downloaded ({str(error).strip()[:200]})") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@contextmanager
def _without_download_bars() -> Iterator[None]:
    from huggingface_hub import utils

    were_on = not utils.are_progress_bars_disabled()
    if were_on:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            utils.enable_progress_bars()


@contextmanager
def quietly() -> Iterator[None]:
    """Loading prints bars and notices that are of no use here. The caller's settings are put back afterwards."""
    from huggingface_hub import utils
    from transformers.utils import logging as transformers_logging

    loggers = [logging.getLogger(name) for name in ("transformers", "sentence_transformers")]
    levels = [logger.level for logger in loggers]
    had_bars = transformers_logging.is_progress_bar_enabled()
    had_download_bars = not utils.are_progress_bars_disabled()
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    if had_bars:
        transformers_logging.disable_progress_bar()  # this and its opposite switch the hub's bars too
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        if had_bars:
            transformers_logging.enable_progress_bar()
        if had_bars and not had_download_bars:
            utils.disable_progress_bars()


def fingerprint(folder: Path) -> str:
    """A hash of the weights, the tokenizer and the settings."""
    digest = hashlib.sha256()
    found = {path.relative_to(folder) for depth in ("", "*/") for kind in _WANTED for path in folder.glob(depth + kind)}
    for path in sorted(path for path in found if not any(map(path.match, _UNWANTED))):
        digest.update(path.as_posix().encode())
        with (folder / path).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:24]


def load(name: str, folder: Path) -> Any:
    """A `SentenceTransformer`. A model that states no pooling gets the mean of its tokens."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise ValueError(_MISSING) from None
    try:
        modules = json.loads((folder / "modules.json").read_bytes()) if (folder / "modules.json").exists() else []
        for module in modules:
            if not module["type"].startswith("sentence_transformers."):
                raise ValueError(f"it needs code of its own, {module['type']}")
        for part in [folder, *(folder / module["path"] for module in modules)]:
            if any(part.glob("*.bin")) and not any(part.glob("*.safetensors")):
                raise ValueError("its weights are a pickle, which is never opened; convert them to safetensors")
        options = {"use_safetensors": True, "dtype": "float32"}
        with quietly():
            return SentenceTransformer(str(folder), device="cpu", trust_remote_code=False, model_kwargs=options).eval()
    except Exception as error:  # a damaged folder can raise anything
        raise ValueError(f"the encoder {name!r} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
