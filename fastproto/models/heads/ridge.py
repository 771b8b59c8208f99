"""A head that needs no training: kernel ridge regression from the shots to their classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.models.heads.base import Head
from fastproto.models.heads.prepared import PreparedClasses, check_features, kept_shots
from fastproto.ops.core.execute import without_autocast

MOST_SHOTS = 1 << 14  # with padding; their kernel matrix then takes 1 GB


class RidgeHead(Head):
    """Regresses each class's indicator on the kernel exp(sharpness · (cosine − 1)), over the shots of all classes.

    A logit is near 1 for a query that is like its class's shots, and near 0 for one that is like none. Preparing S
    shots takes S × S numbers, so there may be at most 16,384.

    Args:
        ridge: is added to the kernel matrix's diagonal.
        balance: a class's targets are scaled by its number of shots to the power −balance, so that a class with few
            shots is not drowned by the others.
    """

    takes_groups = True
    prepares_groups_together = True
    has_unscaled_logits = True

    def __init__(self, sharpness: float = 3.0, ridge: float = 0.1, balance: float = 0.4) -> None:
        super().__init__()
        for name, value in [("sharpness", sharpness), ("ridge", ridge)]:
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value!r}")
        if not 0 <= balance <= 1:
            raise ValueError(f"balance must be from 0 to 1, got {balance!r}")
        self.sharpness = sharpness
        self.ridge = ridge
        self.balance = balance

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return self.prepare_groups([(support, support_mask)])[0]

    def prepare_groups(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> list[PreparedClasses]:
        groups = [self.checked(support, mask) for support, mask in groups]
        kept = [kept_shots(support, mask) for support, mask in groups]
        shots = _unit(torch.cat([support.flatten(-3, -2) for support, _ in groups], -2))
        if shots.shape[-2] > MOST_SHOTS:
            raise ValueError(
                f"the ridge head takes at most {MOST_SHOTS:,} shots, padding included, and here are "
                f"{shots.shape[-2]:,}; use another head, such as whitened-subspace"
            )
        is_shot = torch.cat([x.flatten(-2) for x in kept], -1).unsqueeze(-1)
        with without_autocast(shots):
            system = _kernel(shots, shots, self.sharpness) * (is_shot & is_shot.mT)
            system.diagonal(0, -2, -1).add_(self.ridge)
            root = torch.linalg.cholesky_ex(system).L
            coefficients = torch.cholesky_solve(self._targets(kept, shots.dtype) * is_shot, root)
        parts = coefficients.split([x.shape[-2] for x in kept], -1)
        return [_Regression(*group, shots, part, self.sharpness) for group, part in zip(groups, parts, strict=True)]

    def _targets(self, kept: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """(..., S, N). A class of the usual size, which is the geometric mean, gets 1."""
        counts = torch.cat([x.sum(-1) for x in kept], -1)
        log_counts = counts.clamp(min=1).to(dtype).log()
        usual = log_counts.sum(-1, keepdim=True) / (counts > 0).sum(-1, keepdim=True).clamp(min=1)
        indicators = [
            torch.eye(x.shape[-2], dtype=dtype, device=x.device).repeat_interleave(x.shape[-1], 0) for x in kept
        ]
        return torch.block_diag(*indicators) * (self.balance * (usual - log_counts)).exp().unsqueeze(-2)


def _unit(x: Tensor) -> Tensor:
    return functional.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=-1)


def _kernel(a: Tensor, b: Tensor, sharpness: float) -> Tensor:
    return (a @ b.mT).sub_(1).mul_(sharpness).exp_()


class _Regression(PreparedClasses):
    """Some of the classes. Each has a coefficient for every shot of the whole support set."""

    def __init__(
        self, support: Tensor, mask: Tensor | None, all_shots: Tensor, coefficients: Tensor, sharpness: float
    ) -> None:
        super().__init__(support, mask)
        self.all_shots = all_shots
        self.coefficients = coefficients
        self.sharpness = sharpness
        self.has_shots = self.kept.any(-1).unsqueeze(-2)
        self.numbers_per_pair = 1 + all_shots.shape[-2] // max(1, self.count)

    def __call__(self, query: Tensor) -> Tensor:
        check_features("query", query, self.all_shots.shape[-1])
        with without_autocast(query):
            logits = _kernel(_unit(query), self.all_shots, self.sharpness) @ self.coefficients
        return torch.where(self.has_shots, logits, -math.inf)
