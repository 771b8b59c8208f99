"""FRN, which rebuilds a query's map from each class's positions by ridge regression."""

import torch
from torch import Tensor, nn

from fastproto.models.heads.base import Head
from fastproto.models.heads.maps import MapClasses
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.ops.core.execute import without_autocast

_LEAST_RIDGE = 1e-6  # the authors'


class FRNHead(Head):
    """The logit is −scale times the mean over a query's positions q of ‖ρ q Sᵀ (S Sᵀ + λ)⁻¹ S − q‖².

    S holds the K · T positions of a class's shots, λ = exp(alpha) · K · T / D, and ρ = exp(beta). The parameters
    `scale`, `alpha` and `beta` start at 1, 0 and 0, which suits features whose positions have a length of about 1.

    From Wertheimer et al. 2021, "Few-Shot Classification with Feature Map Reconstruction Networks".
    """

    takes_maps = True
    transductive = False
    takes_groups = True
    works_untrained = True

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
        """In float64, since large features leave λ below float32's rounding. Only CUDA is taken to have that dtype."""
        device, dtype = shots.device, torch.promote_types(shots.dtype, torch.float32)
        place = device if shots.is_cuda else torch.device("cpu")
        exact, positions, alpha, beta = (x.to(place).double() for x in (shots, positions, head.alpha, head.beta))
        ridge = (positions.clamp(min=1) / shots.shape[-1] * alpha.exp() + _LEAST_RIDGE)[..., None, None]
        rho = beta.exp()
        gram = exact @ exact.mT if self.has_few_positions else exact.mT @ exact
        identity = torch.eye(gram.shape[-1], dtype=torch.float64, device=place)
        root = torch.linalg.cholesky_ex(gram + ridge * identity).L
        inverse_root = torch.linalg.solve_triangular(root, identity, upper=False)
        if not self.has_few_positions:
            self.planes = ((1 - rho) * identity + rho * ridge * (inverse_root.mT @ inverse_root)).to(dtype).to(device)
            return
        metric = rho * (2 - rho) * identity + rho**2 * ridge * (inverse_root @ inverse_root.mT)
        if not torch.compiler.is_compiling() and 0.01 < rho < 1.99:
            inverse_root = torch.linalg.cholesky_ex(metric).L.mT @ inverse_root
        else:
            self.metric = metric.to(dtype).to(device)
        self.planes = inverse_root.to(dtype).to(device) @ shots.to(dtype)

    def scores(self, query: Tensor) -> Tensor:
        query = query.to(self.planes.dtype)
        Q, T = query.shape[-3:-1]
        p = (query.flatten(-3, -2) @ self.planes.flatten(-3, -2).mT).unflatten(-1, self.planes.shape[-3:-1])
        if self.metric is None:
            squares = torch.linalg.vector_norm(p, dim=-1).square()
        else:
            squares = (torch.einsum("...qnp,...npr->...qnr", p, self.metric) * p).sum(-1)
        distances = squares.unflatten(-2, (Q, T))
        if self.has_few_positions:
            distances = torch.linalg.vector_norm(query, dim=-1, keepdim=True).square() - distances
        return -self.scale * distances.mean(-2)
