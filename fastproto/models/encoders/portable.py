"""A pretrained model as a few files in memory, which load with no network and no cache.

The files may come from anyone. So only data of known kinds is written out, only within a temporary folder, and without
the settings that would make the libraries run code, or look anywhere else.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastproto.data.writing import naming_if_full
from fastproto.models.encoders import identity, vision
from fastproto.models.encoders.images import ImageEncoder
from fastproto.models.encoders.loading import without_loading_bars
from fastproto.models.encoders.pretrained import PretrainedEncoder

Files = Mapping[str, bytes]  # by their paths
Portable = PretrainedEncoder | ImageEncoder

_FOLDER = r"\w{1,64}"
_FILE = re.compile(
    rf"(?:{_FOLDER}/)?(?!adapter)(?:\w[\w-]{{0,63}}\.(?:json|txt|safetensors|codes)|[\w.]{{1,64}}\.model)"
)
_MODULE = re.compile(
    r"sentence_transformers\.[\w.]+\.(?:Transformer|Pooling|Normalize|Dense|LayerNorm|StaticEmbedding)"
)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")  # their keys are words, and not settings
_LEADS_ELSEWHERE = re.compile(
    r"auto_map|custom|remote_code|implementation|kernels|quantiz|backbone|template|init_inputs|transformers_weights"
    r"|model_name|(?:files?|path|dir|folder)$|^(?:model|config|processor|tokenizer)_(?:kw)?args$"
)
_ALLOWED = {
    "method": r"forward|get_text_features",
    "activation_function": r"\w+|torch\.nn\.modules\.\w+\.\w+",
    "architecture": r"\w+",  # timm would look on the hub for one with a prefix
}
_PROBES = ["A text to compare.", "Größe, café: 42 OTHER words?"]


def network_of(encoder: Portable) -> nn.Module:
    return encoder.found.network if isinstance(encoder, ImageEncoder) else encoder.pipeline.network


def files_of(encoder: Portable) -> tuple[Files, str]:
    """Its files, with the weights that it has now, and their fingerprint. They are known to load as the same model."""
    with tempfile.TemporaryDirectory() as folder, naming_if_full(folder), without_loading_bars():
        (encoder.found if isinstance(encoder, ImageEncoder) else encoder.pipeline).save(folder)
        paths = {path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*"))}
        files = {name: path.read_bytes() for name, path in paths.items() if _FILE.fullmatch(name)}
    with _written_out(files) as folder, torch.autocast("cpu", enabled=False):
        if isinstance(encoder, ImageEncoder):
            model = vision.find(folder, None, None)
            fingerprint, theirs, ours = model.fingerprint, model.probe(), encoder.found.probe()
        else:
            found = identity.find(folder, None, None, encoder.whole_pipeline)
            fingerprint, theirs = found.fingerprint, found.pipeline.encode(_PROBES, torch.device("cpu"))
            ours = encoder.pipeline.encode(_PROBES, encoder.device)
    if ours.shape != theirs.shape or not (ours - theirs).norm() <= 1e-2 * ours.norm():
        raise ValueError("it gives other vectors when it is loaded from its own files alone")
    return files, fingerprint


def encoder_from(files: Files, fingerprint: str, described: Mapping[str, Any]) -> Portable:
    """`described` has the kind and the settings of the encoder that gave the files. The result has them too."""
    kind = ImageEncoder if described["kind"] == ImageEncoder.kind else PretrainedEncoder
    settings = {name: value for name, value in described.items() if name != "kind"}
    with _written_out(files) as folder:
        arguments: dict[str, Any] = {**settings, "name": folder, "revision": None, "fingerprint": fingerprint}
        encoder = kind(**arguments)
    encoder.name = settings["name"]
    if isinstance(encoder, ImageEncoder):
        encoder.found = encoder.found._replace(revision=settings["revision"], fingerprint=settings["fingerprint"])
    else:
        encoder.revision, encoder.fingerprint = settings["revision"], settings["fingerprint"]
    return encoder


@contextmanager
def _written_out(files: Files) -> Iterator[str]:
    for name in files:
        if not _FILE.fullmatch(name):
            raise ValueError(f"a bundle may not hold the file {name!r}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, naming_if_full(folder):
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(_made_safe(path.name.lower(), content))
        yield folder


def _made_safe(name: str, content: bytes) -> bytes:
    if name == "modules.json":
        for module in json.loads(content):
            if not _MODULE.fullmatch(module["type"]) or not re.fullmatch(f"{_FOLDER}|", module["path"]):
                raise ValueError(f"a bundle may not hold the module {module['type']!r} in {module['path']!r}")
    elif name.endswith(".json") and name not in _VOCABULARIES:
        return json.dumps(json.loads(content, object_hook=_own_settings)).encode()
    return content


def _own_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for key, pattern in _ALLOWED.items():
        if settings.get(key) is not None and not re.fullmatch(pattern, str(settings[key])):
            raise ValueError(f"a bundle may not have {settings[key]!r} as its {key}")
    return {key: value for key, value in settings.items() if not _LEADS_ELSEWHERE.search(key)}
