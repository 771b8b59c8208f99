"""Decodes PNG and JPEG files into upright RGB images."""

import hashlib
import io
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.data import limits
from fastproto.data.examples import ImageFile
from fastproto.data.lazy_rows import LazyRows
from fastproto.data.source import DataError, PathLike

_THUMBNAIL = (16, 16)
_MOST_BYTES_KEPT = 1 << 30  # of decoded pixels


def image_file(path: PathLike, label: str = "") -> ImageFile:
    """The file is decoded now, so that a damaged one is found before any long work."""
    content = _content_of(path)
    image, size = _decoded(path, content, is_draft=True)
    thumbnail = image.resize(_THUMBNAIL, _pillow(path).Image.Resampling.BOX).tobytes()
    digest = hashlib.sha256(content).digest()
    return ImageFile(os.path.abspath(path), label, printable(path), size, digest, thumbnail)


def printable(path: PathLike) -> str:
    """A file's name may hold bytes that are no text."""
    return os.fspath(path).encode(errors="surrogateescape").decode(errors="replace")


def pixels_of(path: str, digest: bytes) -> Any:
    """The Pillow image of an `ImageFile`."""
    content = _content_of(path)
    if hashlib.sha256(content).digest() != digest:
        raise DataError(f"{path} has changed since it was read")
    return _decoded(path, content, is_draft=False)[0]


def _pillow(path: PathLike) -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise DataError(
            f"{path} needs an extra: pip install 'fastproto-torch[images]', or '.[images]' in a checkout"
        ) from None
    return PIL


def _content_of(path: PathLike) -> bytes:
    if not os.path.isfile(path):
        raise DataError(f"{path} is not there, or is a link to a file that is gone")
    if os.path.getsize(path) > limits.IMAGE_BYTES:
        raise DataError(f"{path} is larger than the limit of {limits.IMAGE_BYTES:,} bytes for an image")
    with open(path, "rb") as file:
        return file.read()


def _decoded(path: PathLike, content: bytes, is_draft: bool) -> tuple[Any, tuple[int, int]]:
    """The image, and its full width and height. A draft of a JPEG is smaller, and far quicker."""
    pillow = _pillow(path)

    def opened() -> Any:
        return pillow.Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of metadata that is not used, and of sizes that are refused here
            image = opened()
            width, height = image.size
            _check_size(path, width, height)
            opened().verify()  # decoding alone passes over a PNG's checksums
            if is_draft:
                image.draft(None, (4 * _THUMBNAIL[0], 4 * _THUMBNAIL[1]))
            is_sideways = image.getexif().get(0x0112) in (5, 6, 7, 8)  # EXIF's orientation
            upright = _as_rgb(pillow, pillow.ImageOps.exif_transpose(image))
    except DataError:
        raise
    except pillow.Image.DecompressionBombError:
        raise _too_many_pixels(path) from None
    except pillow.UnidentifiedImageError:
        raise DataError(f"{path} is damaged, or is no PNG or JPEG image") from None
    except Exception as error:  # Pillow's parsers raise many kinds
        raise DataError(f"{path} is a damaged image: {error}") from None
    return upright, (height, width) if is_sideways else (width, height)


def _too_many_pixels(path: PathLike) -> DataError:
    return DataError(f"{path} has more than the limit of {limits.IMAGE_PIXELS:,} pixels; make it smaller")


def _check_size(path: PathLike, width: int, height: int) -> None:
    if width * height > limits.IMAGE_PIXELS:
        raise _too_many_pixels(path)
    if max(width, height) > limits.IMAGE_ASPECT * min(width, height):
        raise DataError(
            f"{path} has {width:,} × {height:,} pixels, and one side may be at most {limits.IMAGE_ASPECT} times the "
            "other; crop it"
        )


def _as_rgb(pillow: Any, image: Any) -> Any:
    """What is transparent becomes white, or black if the picture itself is all white."""
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to 255
        image = pillow.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    for colour in ("white", "black"):
        flat = pillow.Image.alpha_composite(pillow.Image.new("RGBA", image.size, colour), image).convert("RGB")
        if flat.getextrema() != ((255, 255),) * 3:
            break
    return flat


class PixelRows(LazyRows):
    """Images of one size, as (M, 3, height, width) from 0 to 1. Each is decoded once, if all fit in a gigabyte."""

    def __init__(self, images: Sequence[ImageFile]) -> None:
        width, height = images[0].size
        for other in images:
            if other.size != (width, height):
                raise ValueError(
                    f"an encoder of your own needs images of one size, and {images[0].text} has {width} × {height} "
                    f"pixels where {other.text} has {other.size[0]} × {other.size[1]}"
                )
        super().__init__((len(images), 3, height, width))
        self.images = images
        self.kept: dict[int, np.ndarray] = {}

    def _read(self, rows: Tensor) -> Tensor:
        found = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for place, row in enumerate(rows.tolist()):
            pixels = self.kept.get(row)
            if pixels is None:
                pixels = np.asarray(pixels_of(self.images[row].path, self.images[row].digest)).transpose(2, 0, 1)
            if self.shape.numel() <= _MOST_BYTES_KEPT:
                self.kept[row] = pixels
            found[place] = pixels
        return torch.from_numpy(found) / 255
