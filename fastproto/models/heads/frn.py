"""FRN, which rebuilds a query's map from each class's positions by ridge regression."""

import torch
from torch import Tensor, nn

from fastproto.models.heads.base import Head
from fastproto.models.heads.maps import MapClasses
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.layers.projected_squares import projected_squares, projections, squared_lengths

_LEAST_RIDGE = 1e-6  # the authors'
_MOST_IN_FLOAT32 = 2**13  # of ‖S‖² / λ; beyond it the rounding of S Sᵀ comes too near λ
_MOST_FOR_QUERIES_IN_FLOAT32 = 2**22  # of the same; beyond it ‖q‖² − ‖p‖² may lose most of its digits


class FRNHead(Head):
    """The logit is −scale times the mean over a query's positions q of ‖ρ q Sᵀ (S Sᵀ + λ)⁻¹ S − q‖².

    S holds the K · T positions of a class's shots, λ = exp(alpha) · K · T / D, and ρ = exp(beta). The parameters
    `scale`, `alpha` and `beta` start at 1, 0 and 0, which suits features whose positions have a length of about 1.
    The authors' second loss, which keeps the classes' positions orthogonal, is left out.

    From Wertheimer et al. 2021, "Few-Shot Classification with Feature Map Reconstruction Networks".
    """

    takes_maps = True
    transductive = False
    takes_groups = True
    works_untrained = True  # its parameters start at useful values, so `evaluate` takes it without a checkpoint

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.alpha = nn.Parameter(torch.zeros(()))
        self.beta = nn.Parameter(torch.zeros(()))

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return _Reconstructions(support, support_mask, self)


class _Reconstructions(MapClasses):
    """A query's positions meet all classes in one product, p = planes · q.

    For K · T < D, let S Sᵀ + λ = L Lᵀ. The distance is ‖q‖² − zᵀ C z, with z = L⁻¹ S q and
    C = ρ (2 − ρ) + ρ² λ L⁻¹ L⁻ᵀ. A Cholesky factor of C goes into the planes, which leaves ‖q‖² − ‖p‖². With ρ near 2
    or above it C may have no such factor; then p is z, and C is kept as `metric`.

    Otherwise the planes are the D × D matrix 1 − ρ + ρ λ (Sᵀ S + λ)⁻¹, and the distance is ‖p‖².
    """

    metric: Tensor | None = None

    def __init__(self, support: Tensor, mask: Tensor | None, head: FRNHead) -> None:
        super().__init__(support, mask)
        K, T, D = support.shape[-3:]
        self.scale = head.scale
        self.has_few_positions = K * T < D
        self.numbers_per_pair = T * max(1, min(K * T, D))
        with without_autocast(support):
            self._factorise(self.support.flatten(-3, -2), self.kept.sum(-1) * T, head)

    def _factorise(self, shots: Tensor, positions: Tensor, head: FRNHead) -> None:
        shots = exact = shots.to(torch.promote_types(shots.dtype, torch.float32))
        ridge = positions.clamp(min=1).to(shots) / shots.shape[-1] * head.alpha.to(shots).exp() + _LEAST_RIDGE
        is_compiling = torch.compiler.is_compiling()  # then nothing may depend on values
        self.dtype = shots.dtype
        sizes = squared_lengths(shots.detach()).sum(-1) / ridge.detach()
        if is_compiling or (sizes > _MOST_IN_FLOAT32).any():
            exact = (shots if shots.is_cuda else shots.cpu()).double()  # not every device has float64
            if not is_compiling and exact.device == shots.device and (sizes > _MOST_FOR_QUERIES_IN_FLOAT32).any():
                shots = exact
        ridge, rho = ridge[..., None, None].to(exact.device).to(exact), head.beta.to(exact.device).to(exact).exp()

        def as_shots(x: Tensor) -> Tensor:
            return x.to(shots.dtype).to(shots.device)

        gram = exact @ exact.mT if self.has_few_positions else exact.mT @ exact
        identity = torch.eye(gram.shape[-1], dtype=exact.dtype, device=exact.device)
        root = torch.linalg.cholesky_ex(gram + ridge * identity).L
        inverse_root = torch.linalg.solve_triangular(root, identity, upper=False)
        if not self.has_few_positions:
            self.planes = as_shots((1 - rho) * identity + rho * ridge * (inverse_root.mT @ inverse_root))
            return
        metric = rho * (2 - rho) * identity + rho**2 * ridge * (inverse_root @ inverse_root.mT)
        if not is_compiling and 0.01 < rho < 1.99:
            inverse_root = torch.linalg.cholesky_ex(metric).L.mT @ inverse_root
        else:
            self.metric = as_shots(metric)
        self.planes = as_shots(inverse_root) @ shots

    def scores(self, query: Tensor) -> Tensor:
        positions = query.to(self.planes.dtype).flatten(-3, -2)
        if self.metric is None:
            distances = projected_squares(positions, self.planes)
        else:
            p = projections(positions, self.planes)
            distances = (torch.einsum("...qnp,...npr->...qnr", p, self.metric) * p).sum(-1)
        if self.has_few_positions:
            distances = squared_lengths(positions).unsqueeze(-1) - distances
        return -self.scale * distances.unflatten(-2, query.shape[-3:-1]).mean(-2).to(self.dtype)
