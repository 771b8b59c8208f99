"""A lower bound on the distance to any prototype that attention can make of a class's shots.

Such a prototype lies in the shots' affine hull. With y = √z (q − s) for one shot s, and orthonormal columns U that span
the other shots' offsets, the z-weighted distance to the hull is ‖y‖² − ‖Uᵀy‖², which is linear in q and q².

U comes from Householder's QR in float64. Where the offsets are dependent (equal shots, zero scores, K > D) it spans
more than they do, which only lowers the bound; so nothing is truncated or regularised.
"""

import math

import torch
from torch import Tensor

from fastproto.ops.execute import without_autocast

_NUMBERS_AT_ONCE = 1 << 19


def _products_are_exact() -> bool:
    """Whether PyTorch's float32 products are computed in float32."""
    switches = torch.backends, torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    return all(getattr(switch, "fp32_precision", "none") in ("none", "ieee") for switch in switches)


class HullBound:
    """For support (N, K, D), its bool mask (N, K), and scores (N, D) that are not negative."""

    def __init__(self, support: Tensor, mask: Tensor | None, scores: Tensor | None) -> None:
        N, K, D = support.shape
        self.dtype, self.rank = torch.promote_types(support.dtype, torch.float32), min(K - 1, D)
        mask = support.new_ones(N, K, dtype=torch.bool) if mask is None else mask
        # Everything is measured from a point among the shots, so that little cancels far from the origin.
        self.centre = support[mask.any(1).nonzero()[:: -(-N // 256), 0]].sum(1, dtype=torch.float64)
        counts = mask.sum(1)[mask.any(1)][:: -(-N // 256)]
        self.centre = (self.centre.sum(0) / counts.sum()).nan_to_num(0, 0, 0).to(self.dtype)
        # In units of S = Σ z (q² + max_k s_k²): each product of D terms is off by D eps/2 of its factors' norms, the
        # squares of `rank` of them by 2 √rank D eps, and the distance that the bound must stay under by (D + 2K) eps.
        self.margin = (D + 2 * K + 16) * (4 + 2 * math.sqrt(self.rank)) * torch.finfo(self.dtype).eps
        self.planes = support.new_empty(N, self.rank + 2, D, dtype=self.dtype)
        self.offsets = support.new_empty(N, self.rank + 1, dtype=self.dtype)
        for part in (slice(i, i + size) for size in [max(1, _NUMBERS_AT_ONCE // (K * D))] for i in range(0, N, size)):
            self._factorise(part, support[part], mask[part], None if scores is None else scores[part])
        self.absent = ~mask.any(1)

    def _factorise(self, part: slice, support: Tensor, mask: Tensor, scores: Tensor | None) -> None:
        order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
        order = torch.where(mask.gather(1, order), order, order[:, :1])  # a masked shot repeats the first kept one
        shots = support[torch.arange(len(order), device=order.device)[:, None], order].double() - self.centre
        first = shots[:, 0]
        z = torch.ones_like(first) if scores is None else scores.double()
        root = z.sqrt().unsqueeze(1)
        directions = torch.linalg.qr((root * (shots[:, 1:] - shots[:, :1])).mT).Q.mT * root
        self.planes[part] = torch.cat([((1 - self.margin) * z)[:, None], (-2 * z * first)[:, None], directions], 1)
        lost = self.margin * (z * shots.square().amax(1)).sum(1) + torch.finfo(self.dtype).tiny * (1 + z.sum(1))
        self.offsets[part, 0] = (z * first.square()).sum(1) - lost
        self.offsets[part, 1:] = -(directions * first.unsqueeze(1)).sum(2)

    def __call__(self, query: Tensor) -> Tensor:
        """(Q, D) → (Q, N): +inf for a class with no shot, and −inf where nothing can be said."""
        dtype = self.dtype if _products_are_exact() else torch.float64
        centred = (query.to(self.dtype) - self.centre).to(dtype)
        powers = torch.cat([centred.square(), centred], 1).T
        bounds = centred.new_empty(len(query), len(self.planes))
        size = max(1, _NUMBERS_AT_ONCE // (len(query) * (self.rank + 1)))
        with without_autocast(query):
            for planes, offsets, out in zip(
                self.planes.split(size), self.offsets.split(size), bounds.split(size, 1), strict=True
            ):
                planes, offsets = planes.to(dtype), offsets.to(dtype)
                total = torch.addmm(offsets[:, :1], planes[:, :2].flatten(1), powers)
                for j in range(self.rank):
                    along = torch.addmm(offsets[:, 1 + j, None], planes[:, 2 + j], powers[query.shape[1] :])
                    total.addcmul_(along, along, value=-1)
                out.copy_(total.nan_to_num_(-math.inf, -math.inf, -math.inf).T)
        return bounds.masked_fill_(self.absent, math.inf) if self.absent.any() else bounds
