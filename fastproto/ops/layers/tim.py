"""TIM's steps: Adam on the prototypes, with the gradient of the loss written out."""

import math

import torch
from torch import Tensor

from fastproto.ops.layers.episode import Episode, EpisodeLayer, lengths, unit

# These are also in csrc/cpu/layers/tim.h. The first three are Adam's usual settings.
_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.999
_EPSILON = 1e-8
_LEAST_SHARE = 1e-30  # of the queries, so that its logarithm is finite


def _plain(episode: Episode, scale: float, *settings: float) -> Tensor:
    """Autograd takes the prototypes' moves for constants, as first-order MAML does."""
    with torch.no_grad():
        moves = _tuned(Episode(*(x.detach() for x in episode)), scale, *settings) - episode.means.detach()
    return scale * unit(episode.means + moves) @ unit(episode.query).mT


def _tuned(
    episode: Episode,
    scale: float,
    steps: float,
    rate: float,
    marginal_weight: float,
    conditional_weight: float,
    alpha: float,
) -> Tensor:
    N, K = episode.kept.shape[-2:]
    Q = episode.query.shape[-2]
    rows = unit(torch.cat([episode.shots.flatten(-3, -2), episode.query], -2))
    labels = torch.eye(N, dtype=rows.dtype, device=rows.device).repeat_interleave(K, -1)
    shot_weights = episode.kept.flatten(-2).unsqueeze(-2) / episode.counts.sum(-2, keepdim=True).clamp(min=1)
    marginal_weights = marginal_weight * episode.can_share_evenly.to(rows.dtype)
    prototypes, absence = episode.means, episode.absence
    mean, square = torch.zeros_like(prototypes), torch.zeros_like(prototypes)
    for step in range(1, int(steps) + 1):
        factors = scale / lengths(prototypes)
        scores = factors * (prototypes @ rows.mT)
        logs = (scores + absence).log_softmax(-2)
        of_shots, of_queries = logs.exp().split([N * K, Q], -1)
        log_shares = of_queries.mean(-1, keepdim=True).clamp(min=_LEAST_SHARE).log()
        slopes = marginal_weights * _entropy_slope(log_shares, alpha)
        slopes = of_queries * (slopes - conditional_weight * _entropy_slope(logs[..., N * K :], alpha)) / Q
        slopes = slopes - of_queries * slopes.sum(-2, keepdim=True)
        slopes = torch.cat([(of_shots - labels) * shot_weights, slopes], -1)  # of the loss, by the scores
        along = (slopes * scores).sum(-1, keepdim=True) * (factors / scale).square()
        gradient = (factors * slopes) @ rows - along * prototypes
        mean = mean.lerp(gradient, 1 - _MEAN_DECAY)
        square = square.lerp(gradient.square(), 1 - _SQUARE_DECAY)
        root = math.sqrt(1 - _SQUARE_DECAY**step)
        size = rate * root / (1 - _MEAN_DECAY**step)
        prototypes = prototypes.addcdiv(mean, square.sqrt() + _EPSILON * root, value=-size)
    return prototypes


def _entropy_slope(logs: Tensor, alpha: float) -> Tensor:
    """Minus the derivative of Tsallis's entropy by each probability, up to a constant, from their logarithms."""
    return logs if alpha == 1 else ((alpha - 1) * logs).expm1() * (alpha / (alpha - 1))


tim = EpisodeLayer("tim.forward", _plain)
