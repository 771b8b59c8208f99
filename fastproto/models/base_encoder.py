"""What every encoder offers, and the one for vectors that are ready-made."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fastproto.models.checks import check_positive


class Encoder(nn.Module):
    """Called on a batch, it gives vectors (..., dim). `type(encoder)(**encoder.settings)` builds another."""

    kind: ClassVar[str]
    dim: int
    token_dim: int
    anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("anchor", torch.empty(0, device="cpu"), persistent=False)  # it may have no parameter

    @property
    def settings(self) -> dict[str, Any]:
        return {"dim": self.dim}

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), self.anchor).device

    def states(self, sentences: Any, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """A state for each token, (..., T, token_dim)."""
        raise NotImplementedError

    def finish(self, pooled: Tensor) -> Tensor:
        """What this encoder does to a vector after pooling."""
        return pooled

    def amplify_words(self, gain: float) -> None:
        """Initialises for a model that averages over tokens."""


class Vectors(NamedTuple):
    """A batch of ready-made vectors, indexed like `Sentences`."""

    vectors: Tensor

    def select(self, index: Any) -> "Vectors":
        return Vectors(self.vectors[index])

    def to(self, device: torch.device | str) -> "Vectors":
        return Vectors(self.vectors.to(device))


class VectorEncoder(Encoder):
    """Passes vectors on as they are."""

    kind = "vectors"

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_positive(dim=dim)
        self.dim = dim

    @property
    def token_dim(self) -> int:  # type: ignore[override]
        raise ValueError("MLMAN and word attention need tokens, and ready-made vectors have none")

    def forward(self, batch: Vectors | Tensor) -> Tensor:
        return batch if isinstance(batch, Tensor) else batch.vectors
