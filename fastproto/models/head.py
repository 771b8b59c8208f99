"""What every head offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastproto.models.checks import check_features
from fastproto.models.prepared import PreparedClasses
from fastproto.ops.op import checked
from fastproto.ops.signature import Input, Signature, mask

SUPPORT = Signature("head", (Input("support", "N K D"), mask("support_mask", "N K")), ())


class Head(nn.Module, ABC):
    dim: int | None = None  # D, for a head whose weights fix it

    def forward(self, support: Tensor, query: Tensor, support_mask: Tensor | None = None, **options: Any) -> Tensor:
        """(..., N, K, D), (..., Q, D), (..., N, K) → the logits (..., Q, N)."""
        return self.prepare(support, support_mask, **options)(query)

    @abstractmethod
    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        """Does all that depends on the support set alone."""

    def prepare_groups(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> list[PreparedClasses]:
        """`prepare` for one support set that comes as several groups of classes, each with its own K and its mask."""
        return [self.prepare(*group) for group in groups]

    def checked(self, support: Tensor, support_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The support with its masked shots zeroed, and the mask as bool."""
        checked(SUPPORT, (support, support_mask))
        check_features("support", support, self.dim)
        if support_mask is None:
            return support, None
        return torch.where(support_mask.bool().unsqueeze(-1), support, 0), support_mask.bool()
