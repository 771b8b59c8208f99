"""A head behind a whitening that is estimated from the support set itself."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.models.heads.base import Head, declared_transductive, prepare_with, takes_groups
from fastproto.models.heads.mean import MeanPrototypes
from fastproto.models.heads.prepared import PreparedClasses, TransformedQueries, check_features, kept_shots
from fastproto.models.heads.solutions import solved
from fastproto.models.heads.subspace import SubspaceHead
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.core.without_gradient import may_launch_on_rows
from fastproto.ops.layers.whiten import whiten_by_features, whiten_by_shots
from fastproto.ops.masked_pool import masked_avg_pool

_MOST_FUSED_FEATURES = 2048  # each thread has a copy of the covariance's factor


class WhitenedHead(Head):
    """Centres all vectors, whitens them by the shots' pooled within-class covariance, and scales them to unit length.

    Args:
        head: classifies the result. By default a class is its mean, at unit length again: the cosine.
        shrinkage: how far the covariance is drawn toward a multiple of the identity; above 0, and at most 1.
    """

    transductive: bool | None = False
    prepares_groups_together = True
    has_unscaled_logits = True

    def __init__(self, head: nn.Module | None = None, shrinkage: float = 0.5) -> None:
        super().__init__()
        if not 0 < shrinkage <= 1:
            raise ValueError(f"shrinkage must be above 0 and at most 1, got {shrinkage!r}")
        self.head = head
        self.shrinkage = shrinkage
        if head is not None and declared_transductive(head) is not False:
            self.transductive = declared_transductive(head)

    @property
    def takes_groups(self) -> bool:  # type: ignore[override]
        """A subclass's own `prepare` would be passed over by `prepare_groups`."""
        return type(self).prepare is WhitenedHead.prepare and (self.head is None or takes_groups(self.head))

    @property
    def _may_rotate(self) -> bool:
        """Whitenings differ by a rotation. A head with a weight for each feature must always get the same one."""
        return self.head is None or getattr(self.head, "ignores_rotation", False)

    def numbers_to_prepare(self, features: int) -> int:
        return 0 if self._may_rotate else 2 * features**2

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return self.prepare_groups([(support, support_mask)])[0]

    def prepare_groups(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> list[PreparedClasses]:
        groups = [self.checked(support, mask) for support, mask in groups]
        whiten = self._whitening(groups)
        prepared: list[PreparedClasses] = []
        for support, mask in groups:
            shots = _whitened_shots(whiten, support, self.shrinkage)
            classes = _unit_means(shots, mask) if self.head is None else prepare_with(self.head, shots, mask)
            prepared.append(TransformedQueries(classes, whiten))
        return prepared

    def _whitening(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> Callable[[Tensor], Tensor]:
        """Works on a system of the S shots or of the D features, whichever is less work."""
        centre, deviations = _centre_and_deviations(groups)
        S, D = deviations.shape[-2:]
        by_shots = self._may_rotate and 2 * S <= D
        factorise = _factor_by_shots if by_shots else _factor_by_features
        transform = _transform_by_shots if by_shots else _transform_by_features
        fused: Callable[..., Tensor] = whiten_by_shots if by_shots else whiten_by_features
        problem = f"whitening by {'shots' if by_shots else 'features'} {self.shrinkage}"
        if by_shots and deviations.is_cpu:  # a device must not be given this factor
            problem += " in float64"
        with without_autocast(deviations):
            (factor,) = solved(problem, deviations, 1, lambda: [factorise(deviations, self.shrinkage)])
        factors = (factor, deviations) if by_shots else (factor,)

        def whiten(x: Tensor) -> Tensor:
            check_features("query", x, D)
            if (by_shots or D <= _MOST_FUSED_FEATURES) and may_launch_on_rows(x, deviations):
                return fused(x, centre, *factors)
            centred = (x - centre).to(centre.dtype)
            # One product for all rows is much quicker than one for each of many small batches.
            rows = centred.flatten(0, -2) if factor.dim() == 2 else centred
            with without_autocast(rows):
                return functional.normalize(transform(rows, *factors), dim=-1).view_as(centred)

        return whiten


def _centre_and_deviations(groups: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor]:
    """The mean of the classes' means (..., 1, D), and each shot less its class's mean (..., S, D)."""
    all_means = []
    have_shots = []
    deviations = []
    for support, mask in groups:
        kept = kept_shots(support, mask).unsqueeze(-1)
        means = masked_avg_pool(support.to(torch.promote_types(support.dtype, torch.float32)), mask)
        all_means.append(means)
        have_shots.append(kept.any(-2))
        centred = support - means.unsqueeze(-2)
        deviations.append((centred if mask is None else centred.where(kept, 0)).flatten(-3, -2))
    class_count = torch.cat(have_shots, -2).sum(-2, keepdim=True).clamp(min=1)
    centre = torch.cat(all_means, -2).sum(-2, keepdim=True) / class_count
    return centre, deviations[0] if len(deviations) == 1 else torch.cat(deviations, -2)


def _shrunk_root(gram: Tensor, deviations: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of (1 − shrinkage) · gram / variance + shrinkage · I, and that mean variance of a feature."""
    variance = gram.diagonal(0, -2, -1).sum(-1)[..., None, None] / deviations.shape[-1]
    # Single shots have no scatter, and then only the identity is left.
    variance = variance.where(variance > torch.finfo(deviations.dtype).tiny, 1)
    shrunk = gram * ((1 - shrinkage) / variance)
    shrunk.diagonal(0, -2, -1).add_(shrinkage)
    return torch.linalg.cholesky_ex(shrunk).L, variance


def _widened(x: Tensor) -> Tensor:
    """Not every device has float64. The shrinkage keeps the systems well conditioned without it."""
    return x.double() if x.is_cpu else x


def _factor_by_features(deviations: Tensor, shrinkage: float) -> Tensor:
    """The covariance's Cholesky factor, (..., D, D)."""
    root, _ = _shrunk_root(_widened(deviations.mT @ deviations), deviations, shrinkage)
    return root.to(deviations.dtype)


def _transform_by_features(rows: Tensor, root: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root.mT, rows, upper=True, left=False)


def _factor_by_shots(deviations: Tensor, shrinkage: float) -> Tensor:
    """M, (..., S, S), such that W = I − Eᵀ M E whitens up to a scale, where E is the deviations.

    The covariance is a Eᵀ E + s I. With L Lᵀ = a E Eᵀ + s I, Woodbury's identity shows that W Wᵀ is s times its inverse
    for M = a L⁻ᵀ (L + √s I)⁻¹.
    """
    wide = _widened(deviations)
    root, variance = _shrunk_root(wide @ wide.mT, deviations, shrinkage)
    identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
    half = torch.linalg.solve_triangular(root + shrinkage**0.5 * identity, identity, upper=False)
    return torch.linalg.solve_triangular(root.mT, half, upper=True) * (1 - shrinkage) / variance


def _transform_by_shots(rows: Tensor, mixing: Tensor, deviations: Tensor) -> Tensor:
    weights = (rows @ deviations.mT).to(mixing.dtype) @ mixing
    return rows - weights.to(rows.dtype) @ deviations


def _whitened_shots(whiten: Callable[[Tensor], Tensor], support: Tensor, shrinkage: float) -> Tensor:
    (rows,) = solved(f"whitened shots {shrinkage}", support, 1, lambda: [whiten(support.flatten(-3, -2))])
    return rows.unflatten(-2, support.shape[-3:-1])


def whitened_subspace() -> WhitenedHead:
    return WhitenedHead(SubspaceHead(1.0), 0.8)


def _unit_means(shots: Tensor, mask: Tensor | None) -> MeanPrototypes:
    classes = MeanPrototypes(shots, mask)
    classes.prototypes = functional.normalize(classes.prototypes, dim=-1)
    return classes
