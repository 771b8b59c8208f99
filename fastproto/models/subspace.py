"""A head that needs no training: the ridge-regularised distance to the affine hull of a class's shots."""

import copy
import math

import torch
from torch import Tensor

from fastproto.models.head import Head
from fastproto.models.prepared import PreparedClasses, best_of, joined, rows_of
from fastproto.models.prototypes import MeanPrototypes
from fastproto.ops.execute import without_autocast

_QUERIES_AT_ONCE, _PLANES_AT_ONCE = 512, 1024


class SubspaceHead(Head):
    """The logit is −min over a of ‖q − c − Σ_k a_k (s_k − c)‖² + ridge · ‖a‖², where c is the mean shot.

    The default ridge suits vectors of about unit length; it scales with their squared length.
    """

    def __init__(self, ridge: float = 0.3) -> None:
        super().__init__()
        if not 0 < ridge < math.inf:
            raise ValueError(f"ridge must be a positive number, got {ridge!r}")
        self.ridge = ridge

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return _Subspaces(*self.checked(support, support_mask), self.ridge)


class _Subspaces(PreparedClasses):
    """With E the centred shots, y = q − c and p = planes · y, the best a is mixing · p.

    For K ≤ D the planes come from the K × K system E Eᵀ + ridge, and the distance is ‖y‖² − ‖p‖². Otherwise they come
    from the D × D system Eᵀ E + ridge, and it is ‖p‖².
    """

    def __init__(self, support: Tensor, mask: Tensor | None, ridge: float) -> None:
        self.count, K, D = support.shape[-3:]
        self.means, self.few = MeanPrototypes(support, mask), K <= D
        self.shots, self.shot_numbers = max(1, min(K, D)), self.means.shot_numbers
        dtype, keep = torch.promote_types(support.dtype, torch.float32), self.means.keep.squeeze(-3).unsqueeze(-1)
        means = self.means.prototypes.double()
        centre = means.detach().sum(-2, keepdim=True) / keep.any(-2).sum(-2, keepdim=True).clamp(min=1)
        self.centre = centre.nan_to_num(0, 0, 0).to(dtype)
        identity, parts = torch.eye(min(K, D), dtype=torch.float64, device=support.device), []
        size = max(1, (1 << 20) // max(1, support[..., :1, :, :].numel()))
        for shots, kept, mean in zip(support.split(size, -3), keep.split(size, -3), means.split(size, -2), strict=True):
            spread = torch.where(kept, shots.double() - mean.unsqueeze(-2), 0)
            gram = spread @ spread.mT if self.few else spread.mT @ spread
            inverse = torch.linalg.solve_triangular(
                torch.linalg.cholesky_ex(gram + ridge * identity).L, identity, upper=False
            )
            planes = inverse @ spread if self.few else inverse * ridge**0.5
            mixing = inverse.mT if self.few else spread @ planes.mT / ridge
            parts.append([x.to(dtype) for x in (planes, planes @ (mean - self.centre).unsqueeze(-1), mixing)])
        self.planes, self.offsets, self.mixing = (torch.cat(x, -3) for x in zip(*parts, strict=True))

    def _along(self, query: Tensor) -> Tensor:
        """p, (..., N, planes, Q)."""
        with without_autocast(query):
            along = self.planes.flatten(-3, -2) @ (query - self.centre).mT
        return along.unflatten(-2, self.planes.shape[-3:-1]) - self.offsets

    def __call__(self, query: Tensor) -> Tensor:
        logits = self.means(query)
        squares = self._along(query).square().sum(-2).mT
        return (logits + squares).clamp(max=0) if self.few else torch.where(logits == -math.inf, logits, -squares)

    def attention(self, query: Tensor) -> Tensor:
        """The weights sum to 1, and may be negative."""
        even = self.means.attention(query)
        with without_autocast(query):
            return even + (self.mixing @ self._along(query)).movedim(-1, -3)

    def search(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """In blocks of both queries and classes, so that the products keep their speed among many classes."""
        size = max(4 * k, _PLANES_AT_ONCE // self.shots)
        if self.count <= size or not self.shot_numbers or torch.compiler.is_compiling():
            return super().search(query, k)

        def best(part: Tensor) -> tuple[Tensor, Tensor]:
            first, *others = torch.arange(self.count, device=part.device).split(size)
            logits, classes = best_of(self.select(first)(part), k)
            for block in others:
                more, places = best_of(self.select(block)(part), min(k, len(block)))
                logits, order = best_of(torch.cat([logits, more], -1), k)
                classes = torch.cat([classes, block[places]], -1).gather(-1, order)
            return logits, classes

        return self.with_gradient(query, *joined(best, self.split(query, _QUERIES_AT_ONCE)))

    def select(self, classes: Tensor) -> PreparedClasses:
        chosen = copy.copy(self)
        chosen.count, chosen.means = classes.shape[-1], self.means.select(classes)
        chosen.planes, chosen.offsets, chosen.mixing = (
            rows_of(x, classes) for x in (self.planes, self.offsets, self.mixing)
        )
        return chosen
