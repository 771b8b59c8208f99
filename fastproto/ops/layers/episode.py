"""What the layers of the transductive heads share: an episode's rows, and the choice of the kernel or the plain path.

Scores are (..., N, Q) here, since a softmax over a few classes is slow when they are the last dimension.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.backends import cpp
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.core.op import check_call, runs_cpp
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.torch_internals import can_skip_dispatcher, is_in_forward_mode

_INPUTS = (Input("support", "N K D"), Input("query", "Q D"), mask("support_mask", "N K"))
_SIGNATURE = Signature("head", _INPUTS, ("Q N",), widens=True)
_MOST_FUSED_ROWS = 1024  # a kernel gives an episode one thread, and larger ones come one at a time
_ABSENT = -1e30  # −inf would make NaN of an episode with no shot at all


class Transform(NamedTuple):
    """What is done to all of an episode's vectors first. The kernels read these fields in this order."""

    normalize: bool
    centre: bool
    power: float = 1.0


class Episode(NamedTuple):
    """Transformed vectors. All fields have the same leading dimensions."""

    shots: Tensor  # (..., N, K, D), zero where masked
    query: Tensor  # (..., Q, D)
    kept: Tensor  # (..., N, K)

    @property
    def counts(self) -> Tensor:
        """Each class's number of shots, (..., N, 1)."""
        return self.kept.sum(-1, keepdim=True).to(self.query.dtype)

    @property
    def means(self) -> Tensor:
        return self.shots.sum(-2) / self.counts.clamp(min=1)

    @property
    def absence(self) -> Tensor:
        """Added to scores, it keeps queries away from the classes with no shot. (..., N, 1)."""
        return (self.counts == 0).to(self.query.dtype) * _ABSENT

    @property
    def can_share_evenly(self) -> Tensor:
        """Whether there is a query for each class that has shots, (..., 1, 1)."""
        return (self.counts > 0).sum(-2, keepdim=True) <= self.query.shape[-2]


def unit(x: Tensor) -> Tensor:
    """At unit length, in float32 or wider. A zero vector stays zero, and its gradient stays small."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x / lengths(x)


def lengths(x: Tensor) -> Tensor:
    """What `unit` divides by, (..., 1)."""
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norms.masked_fill(norms == 0, 1)


class EpisodeLayer(NamedTuple):
    """Maps whole episodes to their logits. `plain` takes an `Episode` and the settings, and gives (..., N, Q)."""

    kernel: str
    plain: Callable[..., Tensor]

    def __call__(
        self, support: Tensor, query: Tensor, support_mask: Tensor | None, transform: Transform, *settings: Any
    ) -> Tensor:
        plan = check_call(_SIGNATURE, (support, query, support_mask))
        shape, dtype = plan.outputs[0]
        if 0 in shape or support.shape[-2] == 0:
            return query.new_full(shape, -math.inf, dtype=dtype)
        if _may_fuse(support, query, support_mask):
            logits = query.new_empty(shape, dtype=dtype)
            numbers = logits.new_tensor([*transform, *settings])
            cpp.launch(self.kernel, [support, query, support_mask, numbers, logits])
            return logits
        with without_autocast(query):
            episode = _transformed(support.to(dtype), query.to(dtype), support_mask, shape[:-2], transform)
            return self.plain(episode, *settings).masked_fill(episode.counts == 0, -math.inf).mT.contiguous()


def _may_fuse(support: Tensor, query: Tensor, support_mask: Tensor | None) -> bool:
    """The kernels have no backward pass, and nothing can trace them."""
    tensors = support, query, support_mask
    if torch.compiler.is_compiling() or not runs_cpp(query) or not can_skip_dispatcher(tensors):
        return False
    needs_gradient = torch.is_grad_enabled() and (support.requires_grad or query.requires_grad)
    is_small = support.numel() > 0 and support.shape[-3:-1].numel() + query.shape[-2] <= _MOST_FUSED_ROWS
    return is_small and not needs_gradient and not is_in_forward_mode(tensors)


def _transformed(
    support: Tensor, query: Tensor, support_mask: Tensor | None, leading: tuple[int, ...], transform: Transform
) -> Episode:
    N, K, D = support.shape[-3:]
    Q = query.shape[-2]
    kept = support.new_ones(N, K, dtype=torch.bool) if support_mask is None else support_mask.bool()
    kept = kept.expand(*leading, N, K)
    is_row = torch.cat([kept.flatten(-2), kept.new_ones(*leading, Q)], -1).unsqueeze(-1)

    def without_padding(rows: Tensor) -> Tensor:
        return rows if support_mask is None else rows.where(is_row, 0)

    rows = torch.cat([support.expand(*leading, N, K, D).flatten(-3, -2), query.expand(*leading, Q, D)], -2)
    rows = without_padding(rows)
    if transform.power != 1:
        is_never_negative = (rows >= 0).all((-2, -1), keepdim=True)
        rows = without_padding((rows.clamp(min=0) + 1e-6).pow(transform.power).where(is_never_negative, rows))
    if transform.normalize:
        rows = unit(rows)
    if transform.centre:
        rows = without_padding(rows - rows.sum(-2, keepdim=True) / is_row.sum(-2, keepdim=True))
        rows = unit(rows) if transform.normalize else rows
    return Episode(rows[..., : N * K, :].unflatten(-2, (N, K)), rows[..., N * K :, :], kept)
