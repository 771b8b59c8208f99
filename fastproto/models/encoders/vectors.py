"""Encoders of ready-made vectors, feature maps and other arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastproto.arguments import check_at_least
from fastproto.data.arrays import stacked
from fastproto.data.examples import IMAGES, VECTORS, Examples, kind_of
from fastproto.data.images import PixelRows
from fastproto.data.lazy_rows import LazyRows, blocks_of
from fastproto.models.encoders.base import Encoder, EncoderWithoutTokens, no_maps

_ROWS_AT_ONCE = 4096
_NUMBERS_AT_ONCE = 1 << 19  # of images, whose activations are many times larger


class Vectors(NamedTuple):
    """A batch with one vector for each example."""

    vectors: Tensor  # (..., D)


class Maps(NamedTuple):
    """A batch with a feature map for each example."""

    vectors: Tensor  # (..., D), each map's mean
    maps: Tensor  # (..., T, D)


class _ReadsVectors(EncoderWithoutTokens):
    def _rows(self, examples: Examples, for_maps: bool) -> Tensor | LazyRows:
        raise NotImplementedError

    def tokenize(self, examples: Examples) -> Tensor:
        return self._rows(examples, for_maps=False)[:]

    def stored_inputs(self, examples: Examples, for_maps: bool) -> Tensor | LazyRows:
        if type(self).tokenize is not _ReadsVectors.tokenize:
            return self.inputs_of(examples)
        self.check_kind(examples)
        return self._rows(examples, for_maps)


class VectorEncoder(_ReadsVectors):
    """Passes vectors on as they are. Of feature maps it takes the mean, unless the head takes maps."""

    kind = "vectors"
    takes_leading_dimensions = True

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_at_least(1, dim=dim)
        self.dim = dim

    @property
    def settings(self) -> dict[str, Any]:
        return {"dim": self.dim}

    @property
    def input_features(self) -> int:
        return self.dim

    def _rows(self, examples: Examples, for_maps: bool) -> Tensor | LazyRows:
        features = stacked(examples).features
        shape = tuple(features.shape[1:])
        if len(shape) > 2:
            raise ValueError(
                f"examples of shape {shape} need an encoder of your own; ready-made features are (rows, D), or "
                "(rows, T, D) for maps, as x.flatten(2).mT makes of (rows, D, height, width)"
            )
        if shape[-1] != self.dim:
            raise ValueError(f"the model takes vectors of {self.dim} features, and these are vectors of {shape[-1]}")
        if for_maps and len(shape) == 1:
            raise no_maps("these examples are single vectors")
        rows = features.to(dtype=self.anchor.dtype)
        return rows.tensor_if_cheap() if for_maps or len(shape) == 1 else self._means(rows)

    def _means(self, features: LazyRows) -> Tensor:
        means = torch.empty(len(features), self.dim, dtype=features.dtype)
        start = 0
        for block in blocks_of(features):
            means[start : start + len(block)] = block.mean(1)
            start += len(block)
        return means

    def forward(self, batch: Tensor) -> Tensor:
        return batch

    def maps_of(self, batch: Tensor) -> Tensor:
        return batch

    def chunks(self, batch: Tensor) -> Sequence[slice]:
        """All at once, so that nothing is copied."""
        return [slice(None)]


class ModuleEncoder(_ReadsVectors):
    """Makes an encoder of any module from examples (M, ...) to vectors (M, D) or feature maps (M, T, D).

    Images reach it as (M, 3, height, width), from 0 to 1. `example_dims` follows the examples that it was last given.
    """

    reads = (VECTORS, IMAGES)

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    @property
    def dim(self) -> int:  # type: ignore[override]
        raise ValueError(
            f"the size of the vectors of a {self.display_name} is not known, so no head can be built for it; "
            "build the head yourself, as in Model(encoder, HATTHead(dim, shots))"
        )

    @property
    def display_name(self) -> str:
        return type(self.module).__name__

    def _rows(self, examples: Examples, for_maps: bool) -> LazyRows:
        """Rows are copied as they are read, since the module may change its input in place."""
        features = PixelRows(examples) if kind_of(examples) == IMAGES else stacked(examples).features
        self.example_dims = len(features.shape) - 1
        return features.to(dtype=next((x.dtype for x in self.parameters() if x.is_floating_point()), None))

    def forward(self, batch: Tensor) -> Tensor:
        return self.module(batch)

    def _features_of(self, batch: Tensor) -> tuple[Tensor, bool]:
        """What the module gives, and whether those are maps."""
        features, leading = self._of_rows(batch)
        if features.dim() not in (2, 3):
            raise ValueError(
                "the encoder must give a vector for each row, (rows, D), or a feature map, (rows, T, D); got "
                f"{tuple(features.shape)}"
            )
        return features.unflatten(0, leading), features.dim() == 3

    def vectors_of(self, batch: Tensor) -> Tensor:
        features, are_maps = self._features_of(batch)
        return features.mean(-2) if are_maps else features

    def maps_of(self, batch: Tensor) -> Tensor:
        features, are_maps = self._features_of(batch)
        return features if are_maps else super().maps_of(batch)

    def chunks(self, batch: Tensor) -> Sequence[slice]:
        size = _ROWS_AT_ONCE if self.example_dims == 1 else max(1, _NUMBERS_AT_ONCE // batch.shape[1:].numel())
        return [slice(start, start + size) for start in range(0, len(batch), size)]


def as_encoder(module: nn.Module) -> Encoder:
    if not isinstance(module, nn.Module):
        raise TypeError(f"encoder must be an Encoder or another nn.Module, got {type(module).__name__}")
    return module if isinstance(module, Encoder) else ModuleEncoder(module)
