"""A Hugging Face model of images as the encoder."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.arguments import argument
from fastproto.data.examples import IMAGES, Examples
from fastproto.data.images import pixels_of
from fastproto.devices import chunk_size, upload
from fastproto.models.encoders import vision
from fastproto.models.encoders.base import EncoderWithoutTokens
from fastproto.models.encoders.cache import VectorCache
from fastproto.settings.names import PRECISIONS

DEFAULT_IMAGE_ENCODER = "facebook/dinov2-small"

_DIGEST_BYTES = 32
_IMAGES_A_CALL = 16  # of the network, on a CPU
_UNIT_LOGIT_SCALE = 10.0  # on squared distances, which is 20 on cosines


class ImageEncoder(EncoderWithoutTokens):
    """Images → the model's pooled vectors at unit length, or its patches for a head that takes maps.

    A row of its inputs holds the bytes of a file's digest and path. So an image is decoded only when it has to go
    through the network.

    Args:
        name: a folder, or a model on the hub.
        finetune: on, the model's weights are this module's parameters. Off, they are no part of its `state_dict`, and
            results are cached on disk.
        fingerprint: refuse a model with any other content.
        revision: a commit, branch or tag on the hub. With a `fingerprint` it is only the first place to look.
    """

    kind = "images"
    reads = (IMAGES,)
    takes_leading_dimensions = True
    is_slow = True

    def __init__(
        self,
        name: str = DEFAULT_IMAGE_ENCODER,
        finetune: bool = False,
        fingerprint: str | None = None,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        name = os.fspath(name)
        self.found = vision.find(name, revision, fingerprint)
        self.name = os.path.abspath(name) if os.path.isdir(name) else name
        self.finetune = finetune
        self.precision = "float32"
        self.found.network.requires_grad_(finetune)
        if finetune:
            self.network = self.found.network
        self.cache = None if finetune else VectorCache(self.found.fingerprint)
        self.encoded = 0  # images that have been through the network
        self.dim = self.found.dim

    @property
    def settings(self) -> dict[str, Any]:
        found = self.found
        return {
            "name": self.name,
            "finetune": self.finetune,
            "fingerprint": found.fingerprint,
            "revision": found.revision,
        }

    @property
    def display_name(self) -> str:
        return self.name

    def set_precision(self, precision: str) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"{argument('precision')} must be one of {', '.join(PRECISIONS)}; got {precision!r}")
        self.precision = precision

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.network.parameters()) if self.finetune else []

    @property
    def logit_scale(self) -> float:
        """Unit vectors cannot grow to sharpen the softmax."""
        return _UNIT_LOGIT_SCALE if self.finetune else 1.0

    def tokenize(self, examples: Examples) -> Tensor:
        rows = np.array([image.digest + os.fsencode(image.path) for image in examples])  # padded with zeros
        return torch.from_numpy(rows.view(np.uint8).reshape(len(rows), -1))

    def placed(self, batch: Tensor) -> Tensor:
        """They stay on the CPU, where the files are read."""
        return batch

    def chunks(self, batch: Tensor) -> Sequence[slice]:
        size = chunk_size(_IMAGES_A_CALL, self.device)
        return [slice(start, start + size) for start in range(0, len(batch), size)]

    def forward(self, batch: Tensor) -> Tensor:
        return functional.normalize(self._encode(batch, as_maps=False), dim=-1)

    def maps_of(self, batch: Tensor) -> Tensor:
        return self._encode(batch, as_maps=True)

    def _encode(self, batch: Tensor, as_maps: bool) -> Tensor:
        rows = [row.tobytes() for row in batch.flatten(0, -2).cpu().numpy()]
        features = self._run(rows, as_maps) if self.cache is None else self._through_cache(self.cache, rows, as_maps)
        return features.unflatten(0, batch.shape[:-1])

    def _run(self, rows: list[bytes], as_maps: bool) -> Tensor:
        """A caller's own autocast must not change what is cached."""
        self.found.network.to(self.device)
        size = chunk_size(_IMAGES_A_CALL, self.device)
        parts = []
        for start in range(0, len(rows), size):
            pixels = upload(torch.stack(list(map(self._pixels, rows[start : start + size]))), self.device)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
                vectors, maps = self.found.features(pixels)
            parts.append((maps if as_maps else vectors).float())
        self.encoded += len(rows)
        return torch.cat(parts)

    def _pixels(self, row: bytes) -> Tensor:
        return self.found.pixels(pixels_of(os.fsdecode(row[_DIGEST_BYTES:].rstrip(b"\0")), row[:_DIGEST_BYTES]))

    @torch.no_grad()
    def _through_cache(self, cache: VectorCache, rows: list[bytes], as_maps: bool) -> Tensor:
        kind = f"{'map' if as_maps else 'vector'} in {self.precision}".encode()
        keys = [hashlib.sha256(kind + row[:_DIGEST_BYTES]).digest()[:20] for row in rows]
        known = cache.get(keys)
        missing = {key: row for key, row in zip(keys, rows, strict=True) if key not in known}
        if missing:
            fresh = dict(zip(missing, self._run(list(missing.values()), as_maps).flatten(1).cpu().numpy(), strict=True))
            cache.put(fresh)
            known |= fresh
        features = upload(torch.from_numpy(np.stack([known[key] for key in keys])), self.device)
        return features.unflatten(1, (-1, self.dim)) if as_maps else features
