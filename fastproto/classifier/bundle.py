"""A pretrained encoder within a classifier's file. Tuned weights are stored once, among the encoder's own files."""

import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from fastproto.arguments import argument
from fastproto.checkpoint.description import stored_part
from fastproto.checkpoint.folder import Tensors
from fastproto.checkpoint.structure import is_fastprotos
from fastproto.models import Model
from fastproto.models.encoders.base import ENCODERS
from fastproto.models.encoders.portable import Portable, encoder_from, files_of, network_of


class Bundle(NamedTuple):
    files: Tensors  # of bytes, by their paths
    record: dict[str, Any]  # their fingerprint; and if they are tuned, the prefix of their weights among the model's
    weights: Collection[str]  # the names of those weights


def packed(model: Model, is_asked_for: bool) -> Bundle | None:
    """None if the file is to name its encoder, or holds all of it anyway."""
    encoder = model.encoder
    is_portable = isinstance(encoder, Portable) and is_fastprotos(type(encoder))
    if not is_asked_for and not (is_portable and encoder.finetune):
        return None
    if is_fastprotos(type(encoder)) and ENCODERS.get(encoder.kind) is type(encoder) and "name" not in encoder.settings:
        return None
    try:
        if not (is_portable and isinstance(encoder, Portable)):
            raise ValueError("it is no pretrained model of texts or images")
        files, fingerprint = files_of(encoder)
    except ValueError as error:
        problem = f"the encoder {encoder.display_name} cannot be bundled: {error}"
        if is_asked_for:
            raise ValueError(f"{problem}; leave out {argument('bundle', True)}") from None
        warnings.warn(f"{problem}. The file has its tuned weights, and needs the original to load", stacklevel=4)
        return None
    network = network_of(encoder)
    prefix = next((f"{name}." for name, module in stored_part(model).named_modules() if module is network), None)
    tensors = {name: torch.frombuffer(bytearray(x), dtype=torch.uint8) for name, x in files.items() if x}
    return Bundle(tensors, {"fingerprint": fingerprint, "prefix": prefix}, _weights_of(encoder, prefix).keys())


def unpacked(record: dict[str, Any], files: Tensors, described: dict[str, Any]) -> tuple[Portable, Tensors]:
    """The encoder that is `described`, and the weights that the file has left to it."""
    encoder = encoder_from({name: x.numpy().tobytes() for name, x in files.items()}, record["fingerprint"], described)
    return encoder, _weights_of(encoder, record["prefix"])


def _weights_of(encoder: Portable, prefix: str | None) -> Tensors:
    return {} if prefix is None else network_of(encoder).state_dict(prefix=prefix)
