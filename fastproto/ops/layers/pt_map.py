"""PT-MAP's steps, which share the queries evenly among the classes and move the prototypes towards their shares."""

import torch
from torch import Tensor

from fastproto.ops.layers.episode import Episode, EpisodeLayer

# These two are also in csrc/cpu/layers/pt_map.h.
_LOWEST_SCORE = -30.0  # below a query's best. It keeps Sinkhorn's factors within float32
_TOLERANCE = 1e-6  # of a class's share


def _plain(episode: Episode, scale: float, steps: int, rate: float, sinkhorn_steps: int) -> Tensor:
    origin = episode.query.detach().mean(-2, keepdim=True)  # far from it, products would lose the distances' digits
    query, prototypes, counts = episode.query - origin, episode.means - origin, episode.counts
    has_shots = counts > 0
    share = query.shape[-2] / has_shots.to(query.dtype).sum(-2, keepdim=True).clamp(min=1)
    is_balanced = has_shots & episode.can_share_evenly
    sums = counts * prototypes
    query_squares = query.square().sum(-1).unsqueeze(-2)
    offsets = episode.absence  # each step's balancing starts from that of the step before
    for step in range(steps + 1):
        closeness = scale * (2 * prototypes @ query.mT - prototypes.square().sum(-1, keepdim=True) - query_squares)
        offsets = offsets + _balancing(closeness + offsets, share, is_balanced, sinkhorn_steps)
        if step < steps:
            plan = (closeness + offsets).softmax(-2)
            totals = (counts + plan.sum(-1, keepdim=True)).clamp(min=1)
            prototypes = prototypes.lerp((sums + plan @ query) / totals, rate)
    return closeness + offsets


def _balancing(scores: Tensor, share: Tensor, is_balanced: Tensor, steps: int) -> Tensor:
    """What to add to each class's scores so that its probabilities sum to `share`, by Sinkhorn's iteration."""
    odds = (scores - scores.amax(-2, keepdim=True)).clamp(min=_LOWEST_SCORE).exp()
    factors = torch.ones_like(odds[..., :1])
    may_stop = scores.is_cpu and not torch.compiler.is_compiling()  # a GPU would be waited for
    for _ in range(steps):
        totals = factors * (odds / (factors * odds).sum(-2, keepdim=True)).sum(-1, keepdim=True)
        changes = (share / totals).where(is_balanced, 1)
        is_off = ((changes - 1).abs() > _TOLERANCE).any(-2, keepdim=True)
        if may_stop and not is_off.any():
            break
        factors = factors * changes.where(is_off, 1)
    return factors.log()


pt_map = EpisodeLayer("pt_map.forward", _plain)
