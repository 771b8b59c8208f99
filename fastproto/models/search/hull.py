"""A lower bound on the distance to any prototype that attention can make of a class's shots.

Such a prototype lies in the shots' affine hull. With y = √z (q − s) for one shot s, and orthonormal columns U that span
the other shots' offsets, the z-weighted distance to the hull is ‖y‖² − ‖Uᵀy‖², which is linear in q and q².

U comes from Householder's QR in float64. Where the offsets are dependent (equal shots, zero scores, K > D) it spans
more than they do, which only lowers the bound; so nothing is truncated or regularised.
"""

import math

import torch
from torch import Tensor

from fastproto.devices import upload
from fastproto.ops.layers.hull_bounds import hull_bounds

_NUMBERS_AT_ONCE = 1 << 19


class HullBound:
    """For support (N, K, D), its bool mask (N, K), and scores (N, D) that are not negative."""

    def __init__(self, support: Tensor, mask: Tensor | None, scores: Tensor | None) -> None:
        N, K, D = support.shape
        self.dtype = torch.promote_types(support.dtype, torch.float32)
        self.rank = min(K - 1, D)
        # Not every device has float64, so the bound is made on the CPU.
        device = support.device
        support = support.cpu()
        mask = support.new_ones(N, K, dtype=torch.bool) if mask is None else mask.cpu()
        scores = None if scores is None else scores.cpu()
        # Everything is measured from a point among the shots, so that little cancels far from the origin.
        sample = mask.any(1).nonzero()[:: -(-N // 256), 0]
        self.centre = support[sample][mask[sample]].double().mean(0).nan_to_num(0, 0, 0).to(self.dtype)
        # The margin covers rounding, as a share of Σ z (q² + max_k s_k²). A product of D terms is off by D eps/2 of its
        # factors' norms, and the squares of `rank` such products by 2 √rank D eps. The distance that the bound must
        # stay under is itself off by (D + 2K) eps.
        self.margin = (D + 2 * K + 16) * (4 + 2 * math.sqrt(self.rank)) * torch.finfo(self.dtype).eps
        # A class's first plane multiplies q², the second q, and the others are the columns of U.
        self.planes = support.new_empty(N, self.rank + 2, D, dtype=self.dtype)
        self.offsets = support.new_empty(N, self.rank + 2, dtype=self.dtype)
        size = max(1, _NUMBERS_AT_ONCE // (K * D))
        for part in (slice(i, i + size) for i in range(0, N, size)):
            self._factorise(part, support[part], mask[part], None if scores is None else scores[part])
        absent = ~mask.any(1)
        self.absent = upload(absent, device) if absent.any() else None
        self.centre = upload(self.centre, device)
        self.planes = upload(self.planes, device)
        self.offsets = upload(self.offsets, device)

    def _factorise(self, part: slice, support: Tensor, mask: Tensor, scores: Tensor | None) -> None:
        order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
        order = torch.where(mask.gather(1, order), order, order[:, :1])  # a masked shot repeats the first kept one
        shots = support[torch.arange(len(order), device=order.device)[:, None], order].double() - self.centre
        first = shots[:, 0]
        z = torch.ones_like(first) if scores is None else scores.double()
        root = z.sqrt().unsqueeze(1)
        directions = torch.linalg.qr((root * (shots[:, 1:] - shots[:, :1])).mT).Q.mT * root
        self.planes[part] = torch.cat([((1 - self.margin) * z)[:, None], (-2 * z * first)[:, None], directions], 1)
        rounding = self.margin * (z * shots.square().amax(1)).sum(1) + torch.finfo(self.dtype).tiny * (1 + z.sum(1))
        self.offsets[part, 0] = -rounding
        self.offsets[part, 1] = (z * first.square()).sum(1)
        self.offsets[part, 2:] = -(directions * first.unsqueeze(1)).sum(2)

    def __call__(self, query: Tensor) -> Tensor:
        """(Q, D) → (Q, N): +inf for a class with no shot, and −inf where nothing can be said."""
        bounds = hull_bounds(query.to(self.dtype) - self.centre, self.planes, self.offsets)
        return bounds if self.absent is None else bounds.masked_fill_(self.absent, math.inf)
