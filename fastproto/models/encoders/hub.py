"""Finds a Hugging Face model, hashes it, and loads it without running its code or unpickling anything."""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

_WANTED = ["*.json", "*.txt", "*.model", "*.safetensors"]
_UNWANTED = ["onnx/*", "openvino/*", "coreml/*", ".*"]
_MISSING = (
    "a pretrained encoder needs an extra: pip install 'fastproto-torch[encoders]', or '.[encoders]' in a checkout"
)


def locate(name: str) -> Path:
    """A folder, or a model on the hub. A name with no owner is looked for among sentence-transformers' first."""
    if os.path.isdir(name):
        return Path(name)
    try:
        from huggingface_hub import snapshot_download, try_to_load_from_cache, utils
    except ImportError:
        raise ValueError(_MISSING) from None
    reason = ""
    for local in (False, True):  # the hub comes first, since another library may have left a copy without the pooling
        for repository in [name] if "/" in name else [f"sentence-transformers/{name}", name]:
            try:
                if try_to_load_from_cache(repository, "config.json"):
                    utils.disable_progress_bars()  # they would show with nothing to download
                options = {"allow_patterns": _WANTED, "ignore_patterns": _UNWANTED, "local_files_only": local}
                return Path(snapshot_download(repository, **options))
            except Exception as error:  # each version of the client, and of its HTTP library, has errors of its own
                reason = reason or str(error).strip().split("\n")[0][:200]
    raise ValueError(f"the encoder {name!r} is neither a folder nor a model that can be downloaded ({reason})")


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
        import transformers
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise ValueError(_MISSING) from None
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    try:
        modules = json.loads((folder / "modules.json").read_bytes()) if (folder / "modules.json").exists() else []
        for module in modules:
            if not module["type"].startswith("sentence_transformers."):
                raise ValueError(f"it needs code of its own, {module['type']}")
        for part in [folder, *(folder / module["path"] for module in modules)]:
            if any(part.glob("*.bin")) and not any(part.glob("*.safetensors")):
                raise ValueError("its weights are a pickle, which is never opened; convert them to safetensors")
        options = {"use_safetensors": True, "dtype": "float32"}
        return SentenceTransformer(str(folder), device="cpu", trust_remote_code=False, model_kwargs=options).eval()
    except Exception as error:  # a damaged folder can raise anything
        raise ValueError(f"the encoder {name!r} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
