"""A head behind a whitening that is estimated from the support set itself."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastproto.models.heads.base import Head, prepare_with, takes_groups
from fastproto.models.heads.mean import MeanPrototypes
from fastproto.models.heads.prepared import PreparedClasses, TransformedQueries, check_features, kept_shots
from fastproto.models.heads.subspace import SubspaceHead
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.masked_pool import masked_avg_pool


class WhitenedHead(Head):
    """Centres all vectors, whitens them by the shots' pooled within-class covariance, and scales them to unit length.

    Args:
        head: classifies the result. By default a class is its mean, at unit length again: the cosine.
        shrinkage: how far the covariance is drawn toward a multiple of the identity; above 0, and at most 1.
    """

    prepares_groups_together = True
    has_unscaled_logits = True

    def __init__(self, head: nn.Module | None = None, shrinkage: float = 0.5) -> None:
        super().__init__()
        if not 0 < shrinkage <= 1:
            raise ValueError(f"shrinkage must be above 0 and at most 1, got {shrinkage!r}")
        self.head = head
        self.shrinkage = shrinkage

    @property
    def takes_groups(self) -> bool:  # type: ignore[override]
        """A subclass's own `prepare` would be passed over by `prepare_groups`."""
        return type(self).prepare is WhitenedHead.prepare and (self.head is None or takes_groups(self.head))

    def numbers_to_prepare(self, features: int) -> int:
        return 2 * features**2

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return self.prepare_groups([(support, support_mask)])[0]

    def prepare_groups(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> list[PreparedClasses]:
        groups = [self.checked(support, mask) for support, mask in groups]
        whiten = self._whitening(groups)
        prepared: list[PreparedClasses] = []
        for support, mask in groups:
            shots = whiten(support.flatten(-3, -2)).unflatten(-2, support.shape[-3:-1])
            classes = _unit_means(shots, mask) if self.head is None else prepare_with(self.head, shots, mask)
            prepared.append(TransformedQueries(classes, whiten))
        return prepared

    def _whitening(self, groups: Sequence[tuple[Tensor, Tensor | None]]) -> Callable[[Tensor], Tensor]:
        first_support, _ = groups[0]
        D = first_support.shape[-1]
        dtype = torch.promote_types(first_support.dtype, torch.float32)
        # Not every device has float64. The shrinkage keeps the system well conditioned without it.
        identity = torch.eye(D, dtype=torch.float64 if first_support.is_cpu else dtype, device=first_support.device)
        scatter = identity.new_zeros(D, D)
        sum_of_means = identity.new_zeros(1, D)
        class_count = identity.new_zeros(1, 1)
        for support, mask in groups:
            kept = kept_shots(support, mask).unsqueeze(-1)
            means = masked_avg_pool(support.to(dtype), mask)
            centred = torch.where(kept, support - means.unsqueeze(-2), 0).flatten(-3, -2)
            with without_autocast(support):
                scatter = scatter + centred.mT @ centred
            sum_of_means = sum_of_means + means.sum(-2, keepdim=True)
            class_count = class_count + kept.any(-2).sum(-2, keepdim=True)
        # Single shots have no scatter, and then only the identity is left.
        mean_variance = scatter.diagonal(0, -2, -1).mean(-1)[..., None, None] + torch.finfo(dtype).tiny
        covariance = (1 - self.shrinkage) * (scatter / mean_variance) + self.shrinkage * identity
        root = torch.linalg.cholesky_ex(covariance).L.to(dtype)
        centre = (sum_of_means / class_count.clamp(min=1)).to(dtype)

        def whiten(x: Tensor) -> Tensor:
            check_features("query", x, D)
            centred = x - centre
            # One system for all rows is much quicker than one for each of many small batches.
            rows = centred.flatten(0, -2) if root.dim() == 2 else centred
            whitened = torch.linalg.solve_triangular(root.mT, rows, upper=True, left=False)
            return functional.normalize(whitened, dim=-1).view_as(centred)

        return whiten


def whitened_subspace() -> WhitenedHead:
    return WhitenedHead(SubspaceHead(1.0), 0.8)


def _unit_means(shots: Tensor, mask: Tensor | None) -> MeanPrototypes:
    classes = MeanPrototypes(shots, mask)
    classes.prototypes = functional.normalize(classes.prototypes, dim=-1)
    return classes
