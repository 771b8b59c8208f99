"""Encoders of ready-made vectors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastproto.arguments import check_at_least
from fastproto.data.examples import Examples
from fastproto.models.encoders.base import Encoder

_ROWS_AT_ONCE = 4096


class Vectors(NamedTuple):
    """A batch with one vector for each example."""

    vectors: Tensor  # (..., D)


class _ReadsVectors(Encoder):
    reads_vectors = True

    @property
    def token_dim(self) -> int:  # type: ignore[override]
        raise ValueError("MLMAN and word attention need tokens, and ready-made vectors have none")

    def stacked(self, examples: Examples, features: int) -> Tensor:
        for example in examples:
            if len(example.vector) != features:
                raise ValueError(
                    f"the model takes vectors of {features} features, and these are vectors of {len(example.vector)}"
                )
        return torch.from_numpy(np.array([example.vector for example in examples]))


class VectorEncoder(_ReadsVectors):
    """Passes vectors on as they are."""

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

    def tokenize(self, examples: Examples) -> Tensor:
        return self.stacked(examples, self.dim)

    def forward(self, batch: Tensor) -> Tensor:
        return batch

    def chunks(self, batch: Tensor) -> Sequence[slice]:
        """All at once, so that nothing is copied."""
        return [slice(None)]


class ModuleEncoder(_ReadsVectors):
    """Makes an encoder of any module from vectors (M, E) to vectors (M, D)."""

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

    def tokenize(self, examples: Examples) -> Tensor:
        vectors = self.stacked(examples, len(examples[0].vector))
        return vectors.to(next((x.dtype for x in self.parameters() if x.is_floating_point()), vectors.dtype))

    def forward(self, batch: Tensor) -> Tensor:
        return self.module(batch)

    def chunks(self, batch: Tensor) -> Sequence[slice]:
        return [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE)]


def as_encoder(module: nn.Module) -> Encoder:
    if not isinstance(module, nn.Module):
        raise TypeError(f"encoder must be an Encoder or another nn.Module, got {type(module).__name__}")
    return module if isinstance(module, Encoder) else ModuleEncoder(module)
