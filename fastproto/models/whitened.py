"""A head behind a whitening that is estimated from the support set itself."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.models.checks import check_features
from fastproto.models.head import Head
from fastproto.models.prepared import PreparedClasses
from fastproto.models.prototypes import MeanPrototypes, kept_shots
from fastproto.ops.execute import without_autocast
from fastproto.ops.masked_pool import masked_avg_pool

Group = tuple[Tensor, Tensor | None]


class WhitenedHead(Head):
    """Centres all vectors, whitens them by the shots' pooled within-class covariance, and scales them to unit length.

    Args:
        head: classifies the result. By default a class is its mean, at unit length again: the cosine.
        shrinkage: how far the covariance is drawn toward a multiple of the identity; above 0, and at most 1.
    """

    def __init__(self, head: Head | None = None, shrinkage: float = 0.5) -> None:
        super().__init__()
        if not 0 < shrinkage <= 1:
            raise ValueError(f"shrinkage must be above 0 and at most 1, got {shrinkage!r}")
        self.head, self.shrinkage = head, shrinkage

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return self.prepare_groups([(support, support_mask)])[0]

    def prepare_groups(self, groups: Sequence[Group]) -> list[PreparedClasses]:
        groups = [self.checked(*group) for group in groups]
        whiten, prepared = self._whitening(groups), list[PreparedClasses]()
        for support, mask in groups:
            shots = whiten(support.flatten(-3, -2)).unflatten(-2, support.shape[-3:-1])
            classes = MeanPrototypes(shots, mask) if self.head is None else self.head.prepare(shots, mask)
            if self.head is None and isinstance(classes, MeanPrototypes):
                classes.prototypes = functional.normalize(classes.prototypes, dim=-1)
            prepared.append(_Whitened(classes, whiten))
        return prepared

    def _whitening(self, groups: Sequence[Group]) -> Callable[[Tensor], Tensor]:
        D, dtype = groups[0][0].shape[-1], torch.promote_types(groups[0][0].dtype, torch.float32)
        identity = torch.eye(D, dtype=torch.float64, device=groups[0][0].device)
        scatter, total, count = 0 * identity, 0 * identity[:1], identity.new_zeros(1, 1)
        for support, mask in groups:
            keep = kept_shots(support, mask).squeeze(-3).unsqueeze(-1)
            means = masked_avg_pool(support.to(dtype), mask)
            spread = torch.where(keep, support - means.unsqueeze(-2), 0).flatten(-3, -2)
            with without_autocast(support):
                scatter = scatter + spread.mT @ spread
            total, count = total + means.sum(-2, keepdim=True), count + keep.any(-2).sum(-2, keepdim=True)
        # Single shots have no spread, and then only the identity is left.
        scatter = scatter / (scatter.diagonal(0, -2, -1).mean(-1)[..., None, None] + torch.finfo(dtype).tiny)
        root = torch.linalg.cholesky_ex((1 - self.shrinkage) * scatter + self.shrinkage * identity).L.to(dtype)
        centre = (total / count.clamp(min=1)).to(dtype)

        def whiten(x: Tensor) -> Tensor:
            check_features("query", x, D)
            return functional.normalize(
                torch.linalg.solve_triangular(root.mT, x - centre, upper=True, left=False), dim=-1
            )

        return whiten


class _Whitened(PreparedClasses):
    def __init__(self, classes: PreparedClasses, whiten: Callable[[Tensor], Tensor]) -> None:
        self.classes, self.whiten, self.count = classes, whiten, classes.count

    def __call__(self, query: Tensor) -> Tensor:
        return self.classes(self.whiten(query))

    def attention(self, query: Tensor) -> Tensor:
        return self.classes.attention(self.whiten(query))

    def topk(self, query: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        return self.classes.topk(self.whiten(query), k)

    def select(self, classes: Tensor) -> PreparedClasses:
        return _Whitened(self.classes.select(classes), lambda x: self.whiten(x.flatten(0, -2)).view(x.shape))
