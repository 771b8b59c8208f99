"""BD-CSPN's rectified prototypes, and the queries' cosines with them."""

import torch
from torch import Tensor

from fastproto.ops.layers.episode import Episode, EpisodeLayer, lengths, unit


def rectified_prototypes(episode: Episode, sharpness: float, shift: bool) -> Tensor:
    """The mean of each class's shots and nearest queries, weighted by exp(sharpness · cosine). (..., N, D)."""
    shots, query, kept = episode
    if shift:
        mean_shot = shots.sum((-3, -2)) / episode.counts.sum(-2).clamp(min=1)
        query = query + (mean_shot - query.mean(-2)).unsqueeze(-2)
    directions = unit(episode.means)
    shot_cosines = (shots @ directions.unsqueeze(-1) / lengths(shots)).squeeze(-1)
    query_cosines = directions @ query.mT / lengths(query).mT
    nearest = (query_cosines + episode.absence).argmax(-2, keepdim=True)
    is_nearest = nearest == torch.arange(kept.shape[-2], device=kept.device).unsqueeze(-1)
    scores = sharpness * torch.cat([shot_cosines, query_cosines], -1)
    weights = scores.where(torch.cat([kept, is_nearest], -1), torch.finfo(scores.dtype).min).softmax(-1)
    K = kept.shape[-1]
    return (weights[..., None, :K] @ shots).squeeze(-2) + weights[..., K:] @ query


def _plain(episode: Episode, scale: float, sharpness: float, shift: bool) -> Tensor:
    directions = unit(rectified_prototypes(episode, sharpness, shift))
    return scale * (directions @ episode.query.mT) / lengths(episode.query).mT


bd_cspn = EpisodeLayer("bd_cspn.forward", _plain)
