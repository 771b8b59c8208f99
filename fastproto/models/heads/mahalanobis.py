"""A head that needs no training: the Mahalanobis distance, with a covariance for each class."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastproto.devices import upload
from fastproto.models.heads import ranges
from fastproto.models.heads.base import Head
from fastproto.models.heads.linear import as_rows, check_query, joined_shots
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.ops.core.execute import without_autocast

_LEAST_RIDGE_IN_FLOAT32 = 1e-3  # for vectors of unit length


class MahalanobisHead(Head):
    """Simple CNAPS's classifier (Bateni et al., 2020, "Improved Few-Shot Visual Classification").

    The logit is minus the squared Mahalanobis distance to a class's mean. With n shots, the covariance is
    (n · the class's own + that of all shots) / (n + 1) + ridge · I. By the Woodbury identity, no class needs a matrix
    of D × D.

    Args:
        ridge: the paper has 1, on vectors that are not normalized.
        normalize: whether all vectors are first scaled to unit length.
    """

    transductive = False
    takes_groups = True
    prepares_groups_together = True
    ignores_rotation = True

    def __init__(self, *, ridge: float = 0.03, normalize: bool = True) -> None:
        super().__init__()
        self.ridge = ranges.positive("ridge", ridge)
        self.normalize = ranges.switch("normalize", normalize)

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return self.prepare_groups([(support, support_mask)])[0]

    def prepare_groups(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> list[PreparedClasses]:
        groups = [self.checked(support, mask) for support, mask in groups]
        groups = [(as_rows(support, self.normalize), mask) for support, mask in groups]
        dtype = groups[0][0].dtype
        groups = [(self._widened(rows), mask) for rows, mask in groups]
        with without_autocast(groups[0][0]):
            scatter = _Scatter(*joined_shots(groups), self.ridge)
            return [_Gaussians(support, mask, scatter, self.normalize, dtype) for support, mask in groups]

    def _widened(self, rows: Tensor) -> Tensor:
        """Woodbury's identity loses as many digits as the scatter exceeds the ridge by. Apple's GPUs lack float64."""
        is_well_conditioned = self.normalize and self.ridge >= _LEAST_RIDGE_IN_FLOAT32
        return rows if is_well_conditioned or rows.is_mps else rows.double()


class _Scatter:
    """The covariance of all shots over the ridge, as a system of the S shots or of the D features if they are fewer."""

    def __init__(self, rows: Tensor, is_shot: Tensor, ridge: float) -> None:
        count = is_shot.sum(-1)[..., None, None].to(rows.dtype)
        self.ridge = ridge
        self.centre = rows.sum(-2, keepdim=True) / count.clamp(min=1)
        deviations = (rows - self.centre) * (is_shot.unsqueeze(-1) * (ridge * (count - 1).clamp(min=1)).rsqrt())
        by_shots = rows.shape[-2] < rows.shape[-1]
        self.deviations = deviations if by_shots else None
        self.gram = deviations @ deviations.mT if by_shots else deviations.mT @ deviations


class _SharedPrecision:
    """Multiplies rows by the inverse of I + share · scatter, which classes with one number of shots have in common."""

    def __init__(self, scatter: _Scatter, share: float) -> None:
        self.deviations = scatter.deviations
        self.share = share
        self.root = _root_of_identity_plus(self.share * scatter.gram)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.deviations is None:
            return self._solve(rows)
        return rows - (self.share * self._solve(rows @ self.deviations.mT)) @ self.deviations

    def squares(self, rows: Tensor) -> Tensor:
        """Each row's product with its own result, at half the cost. (..., M, 1)."""
        if self.deviations is None:
            return _squares(_half_solve(self.root, rows))
        return _squares(rows) - self.share * _squares(_half_solve(self.root, rows @ self.deviations.mT))

    def _solve(self, rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.root, _half_solve(self.root, rows), upper=False, left=False)


def _half_solve(root: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root.mT, rows, upper=True, left=False)


def _squares(rows: Tensor) -> Tensor:
    return rows.square().sum(-1, keepdim=True)


def _root_of_identity_plus(gram: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(gram + torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)).L


class _ByWoodbury:
    """The distances, times the ridge, to M classes with one number of shots.

    For the shared precision P and a mean m, that is qᵀ P q − 2 qᵀ P m + mᵀ P m − |planes · (q − m)|². The planes are
    Woodbury's correction for the class's own covariance.

    Args:
        means: (..., M, 1, D).
        deviations: (..., M, K, D), whose scatter is a class's own part of its covariance, over the ridge.
        share: the weight of `scatter` in that covariance.
    """

    def __init__(self, means: Tensor, deviations: Tensor, scatter: _Scatter, share: float) -> None:
        self.precision = _SharedPrecision(scatter, share)
        rows = torch.cat([means, deviations], -2)
        rows = self.precision(rows.flatten(-3, -2)).unflatten(-2, rows.shape[-3:-1])
        root = _root_of_identity_plus(rows[..., 1:, :] @ deviations.mT)
        planes = torch.linalg.solve_triangular(root, rows[..., 1:, :], upper=False)
        self.rows = torch.cat([rows[..., :1, :], planes], -2)
        self.offsets = (self.rows * means).sum(-1).unsqueeze(-3)

    def __call__(self, query: Tensor) -> Tensor:
        products = (query @ self.rows.flatten(-3, -2).mT).unflatten(-1, self.offsets.shape[-2:])
        correction = (products[..., 1:] - self.offsets[..., 1:]).square().sum(-1)
        return self.precision.squares(query) - 2 * products[..., 0] + self.offsets[..., 0] - correction


class _ByFactors:
    """The same from each covariance's Cholesky factor, which is less work with more shots than features."""

    def __init__(self, means: Tensor, deviations: Tensor, scatter: _Scatter, share: float) -> None:
        self.means = means
        self.roots = _root_of_identity_plus(deviations.mT @ deviations + share * scatter.gram.unsqueeze(-3))

    def __call__(self, query: Tensor) -> Tensor:
        return _half_solve(self.roots, query.unsqueeze(-3) - self.means).square().sum(-1).mT


class _Gaussians(PreparedClasses):
    """`dtype` is that of the logits. The support may be wider."""

    def __init__(
        self, support: Tensor, mask: Tensor | None, scatter: _Scatter, normalize: bool, dtype: torch.dtype
    ) -> None:
        super().__init__(support, mask)
        N, K, D = support.shape[-3:]
        self.centre = scatter.centre
        self.ridge = scatter.ridge
        self.normalize = normalize
        self.dtype = dtype
        self.counts = self.kept.sum(-1)
        self.numbers_per_pair = 3 * (1 + min(K, D) + D // max(1, N))
        means = support.sum(-2, keepdim=True) / self.counts.clamp(min=1)[..., None, None]
        deviations = (support - means) * self.kept.unsqueeze(-1)
        means = means - self.centre.unsqueeze(-2)
        form = _ByWoodbury if K < D else _ByFactors
        self.parts = []
        for shots, classes in self._classes_by_shots(K, mask):
            share = 1 / (shots + 1)
            own = deviations[..., classes, :, :] * math.sqrt((1 - share) / max(1, shots - 1) / self.ridge)
            self.parts.append((shots, classes, form(means[..., classes, :, :], own, scatter, share)))

    def _classes_by_shots(self, K: int, mask: Tensor | None) -> list[tuple[int, Tensor]]:
        """Each number of shots, with the classes that have it in some episode."""
        device = self.counts.device
        if mask is None:
            return [(K, torch.arange(self.count, device=device))] if K else []
        counts = self.counts.cpu().unsqueeze(0).flatten(0, -2)
        numbers = counts[counts > 0].unique().tolist()
        return [(shots, upload((counts == shots).any(0).nonzero().flatten(), device)) for shots in numbers]

    def __call__(self, query: Tensor) -> Tensor:
        check_query(query, self.centre.to(self.dtype))
        query = as_rows(query, self.normalize) - self.centre
        logits = query.new_full((*query.shape[:-1], self.count), -math.inf)
        with without_autocast(query):
            for shots, classes, distances in self.parts:
                applies = (self.counts[..., classes] == shots).unsqueeze(-2)
                logits[..., classes] = (distances(query) / -self.ridge).where(applies, logits[..., classes])
        return logits.to(self.dtype)
