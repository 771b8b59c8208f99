"""A head that needs no training: the ridge-regularised distance to the affine hull of a class's shots."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.devices import upload
from fastproto.models.batches import select_rows
from fastproto.models.heads.base import Head
from fastproto.models.heads.mean import MeanPrototypes
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.models.heads.solutions import solved
from fastproto.models.search.topk import best_of, search_chunks
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.core.without_gradient import may_launch, may_launch_on_rows
from fastproto.ops.layers.subspace import subspace_factors, subspace_logits

_QUERIES_AT_ONCE = 512
_PLANES_AT_ONCE = 1024
_FUSED_CLASSES_AT_ONCE = 2048
_NUMBERS_TO_FACTORISE_AT_ONCE = 1 << 20
_MOST_FUSED_SHOTS = 32  # LAPACK is quicker for more


class SubspaceHead(Head):
    """The logit is −min over a of ‖q − c − Σ_k a_k (s_k − c)‖² + ridge · ‖a‖², where c is the mean shot.

    The default ridge suits vectors of about unit length; it scales with their squared length.
    """

    transductive = False
    takes_groups = True
    has_unscaled_logits = True
    ignores_rotation = True

    def __init__(self, ridge: float = 0.3) -> None:
        super().__init__()
        if not 0 < ridge < math.inf:
            raise ValueError(f"ridge must be a positive number, got {ridge!r}")
        self.ridge = ridge

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return _Subspaces(*self.checked(support, support_mask), self.ridge)


class _Factors(NamedTuple):
    """For each class, with P = min(K, D). The projection p = planes · (q − c) gives the best a as mixing · p."""

    planes: Tensor  # (..., N, P, D)
    offsets: Tensor  # (..., N, P, 1), planes · (c − centre)
    mixing: Tensor  # (..., N, K, P)


class _Subspaces(PreparedClasses):
    """Let E be the centred shots, and y = q − c.

    For K ≤ D the planes come from the K × K system E Eᵀ + ridge, and the distance is ‖y‖² − ‖p‖². Otherwise they come
    from the D × D system Eᵀ E + ridge, and it is ‖p‖².
    """

    def __init__(self, support: Tensor, mask: Tensor | None, ridge: float) -> None:
        self.count, K, D = support.shape[-3:]
        self.means = MeanPrototypes(support, mask)
        self.has_few_shots = K <= D
        self.numbers_per_pair = max(1, min(K, D))
        self.numbers_per_class = self.means.numbers_per_class
        self.centre, *factors = solved(f"subspace {ridge}", support, 4, lambda: self._solve(support, ridge))
        self.factors = _Factors(*factors)

    def _solve(self, support: Tensor, ridge: float) -> list[Tensor]:
        """The centre and the factors. They need float64, which not every device has, so they are found on the CPU."""
        device = support.device
        support = support.cpu()
        kept = self.means.kept.unsqueeze(-1).cpu()
        means = self.means.prototypes.cpu().double()
        # Queries are measured from the centre of all classes, so that little cancels far from the origin.
        centre = means.detach().sum(-2, keepdim=True) / kept.any(-2).sum(-2, keepdim=True).clamp(min=1)
        centre = centre.nan_to_num(0, 0, 0).to(torch.promote_types(support.dtype, torch.float32))
        suits_kernel = self.has_few_shots and support.shape[-2] <= _MOST_FUSED_SHOTS and support.dtype == torch.float32
        if suits_kernel and may_launch(support, self.means.prototypes):
            return [centre, *subspace_factors(support, self.means.kept, self.means.prototypes, centre, ridge)]
        size = max(1, _NUMBERS_TO_FACTORISE_AT_ONCE // max(1, support[..., :1, :, :].numel()))
        chunks = zip(support.split(size, -3), kept.split(size, -3), means.split(size, -2), strict=True)
        parts = [self._factorise(*chunk, centre, ridge) for chunk in chunks]
        return [upload(x, device) for x in (centre, *(torch.cat(field, -3) for field in zip(*parts, strict=True)))]

    def _factorise(self, shots: Tensor, kept: Tensor, mean: Tensor, centre: Tensor, ridge: float) -> _Factors:
        """In float64."""
        centred = torch.where(kept, shots.double() - mean.unsqueeze(-2), 0)
        gram = centred @ centred.mT if self.has_few_shots else centred.mT @ centred
        identity = torch.eye(gram.shape[-1], dtype=torch.float64, device=gram.device)
        root = torch.linalg.cholesky_ex(gram + ridge * identity).L
        inverse_root = torch.linalg.solve_triangular(root, identity, upper=False)
        if self.has_few_shots:
            planes = inverse_root @ centred
            mixing = inverse_root.mT
        else:
            planes = inverse_root * ridge**0.5
            mixing = centred @ planes.mT / ridge
        offsets = planes @ (mean - centre).unsqueeze(-1)
        return _Factors(*(x.to(centre.dtype) for x in (planes, offsets, mixing)))

    def _projections(self, query: Tensor) -> Tensor:
        """p, (..., N, P, Q)."""
        planes, offsets, _ = self.factors
        with without_autocast(query):
            products = planes.flatten(-3, -2) @ (query - self.centre).mT
        return products.unflatten(-2, planes.shape[-3:-1]) - offsets

    def _is_fused(self, query: Tensor) -> bool:
        planes = self.factors.planes
        return self.has_few_shots and may_launch_on_rows(query, planes.flatten(-3, -2))

    def __call__(self, query: Tensor) -> Tensor:
        planes, offsets, _ = self.factors
        if self._is_fused(query):
            logits = subspace_logits(query, self.centre, self.means.prototypes, planes, offsets)
            has_shots = self.means.has_shots
            return logits if has_shots is None else logits.masked_fill_(~has_shots.unsqueeze(-2), -math.inf)
        to_means = self.means(query)
        squares = self._projections(query).square().sum(-2).mT
        logits = (to_means + squares).clamp(max=0) if self.has_few_shots else -squares
        return torch.where(to_means == -math.inf, to_means, logits)

    def attention(self, query: Tensor) -> Tensor:
        """The weights sum to 1, and may be negative."""
        equal_weights = self.means.attention(query)
        with without_autocast(query):
            return equal_weights + (self.factors.mixing @ self._projections(query)).movedim(-1, -3)

    def search(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """In blocks of both queries and classes, so that the products keep their speed among many classes."""
        # The fused kernel stores no projections.
        size = max(4 * k, _FUSED_CLASSES_AT_ONCE if self._is_fused(query) else _PLANES_AT_ONCE // self.numbers_per_pair)
        if self.count <= size or not self.numbers_per_class or torch.compiler.is_compiling():
            return super().search(query, k)

        def best(chunk: Tensor) -> tuple[Tensor, Tensor]:
            first, *others = torch.arange(self.count, device=chunk.device).split(size)
            logits, classes = best_of(self.select(first)(chunk), k)
            for block in others:
                more, places = best_of(self.select(block)(chunk), min(k, len(block)))
                logits, order = best_of(torch.cat([logits, more], -1), k)
                classes = torch.cat([classes, block[places]], -1).gather(-1, order)
            return logits, classes

        return self.with_gradient(query, *search_chunks(best, self.split(query, _QUERIES_AT_ONCE)))

    def select(self, classes: Tensor) -> PreparedClasses:
        chosen = copy.copy(self)
        chosen.count = classes.shape[-1]
        chosen.means = self.means.select(classes)
        chosen.factors = select_rows(self.factors, classes)
        return chosen
