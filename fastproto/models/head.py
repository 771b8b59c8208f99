"""What every head offers."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from fastproto.ops.op import checked
from fastproto.ops.signature import Input, Signature, mask

SUPPORT = Signature("head", (Input("support", "N K D"), mask("support_mask", "N K")), ())
_PAIRS_AT_ONCE = 1 << 22  # query–class pairs that `topk` holds


class PreparedClasses(ABC):
    """A support set, with all the work that depends on it alone already done."""

    count: int  # N

    @abstractmethod
    def __call__(self, query: Any) -> Tensor:
        """The logits, (..., Q, N). A class with no shot gets −inf."""

    @abstractmethod
    def attention(self, query: Any) -> Tensor:
        """Each shot's weight in the prototype that each query sees, (..., Q, N, K)."""

    def topk(self, query: Any, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k best logits and their classes, best first: two tensors (..., Q, k)."""
        if not 1 <= k <= self.count:
            raise ValueError(f"k must be from 1 to the number of classes, {self.count}; got {k}")
        parts = map(self, self.split(query, max(1, _PAIRS_AT_ONCE // self.count)))
        best = [logits.topk(k) if k > 1 else logits.max(-1, keepdim=True) for logits in parts]
        return torch.cat([part.values for part in best], -2), torch.cat([part.indices for part in best], -2)

    def split(self, query: Any, size: int) -> Any:
        return query.split(size, -2)


class Head(nn.Module, ABC):
    dim: int | None = None  # D, for a head whose weights fix it

    def forward(self, support: Tensor, query: Tensor, support_mask: Tensor | None = None, **options: Any) -> Tensor:
        """(..., N, K, D), (..., Q, D), (..., N, K) → the logits (..., Q, N)."""
        return self.prepare(support, support_mask, **options)(query)

    @abstractmethod
    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        """Does all that depends on the support set alone."""

    def checked(self, support: Tensor, support_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The support with its masked shots zeroed, and the mask as bool."""
        checked(SUPPORT, (support, support_mask))
        check_features("support", support, self.dim)
        if support_mask is None:
            return support, None
        return torch.where(support_mask.bool().unsqueeze(-1), support, 0), support_mask.bool()


def check_features(name: str, x: Tensor, dim: int | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"head: {name} must be a tensor, got {type(x).__name__}")
    if dim is not None and x.shape[-1:] != (dim,):
        raise ValueError(f"head: {name} must have the head's {dim} features, got shape {tuple(x.shape)}")


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
