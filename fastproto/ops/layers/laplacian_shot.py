"""LaplacianShot's steps, in which each query is drawn to the classes of its nearest queries."""

from torch import Tensor

from fastproto.ops.layers.bd_cspn import rectified_prototypes
from fastproto.ops.layers.episode import Episode, EpisodeLayer
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.ops.weighted_sqdist import weighted_sqdist


def _plain(
    episode: Episode, scale: float, sharpness: float, shift: bool, steps: int, neighbours: int, weight: float
) -> Tensor:
    query = episode.query
    Q = query.shape[-2]
    neighbours = min(neighbours, Q - 1)
    own_scores = episode.absence - scale * weighted_sqdist(rectified_prototypes(episode, sharpness, shift), query)
    # The nearest is the query itself, or a copy, which has the same scores.
    nearest = nearest_prototypes(query.detach(), query.detach(), neighbours + 1)[1][..., 1:]
    places = nearest.mT.flatten(-2).unsqueeze(-2).expand(*own_scores.shape[:-1], -1)
    scores = own_scores
    for _ in range(steps):
        votes = scores.softmax(-2).gather(-1, places).unflatten(-1, (neighbours, Q)).sum(-2)
        scores = own_scores + weight * votes
    return scores


laplacian_shot = EpisodeLayer("laplacian_shot.forward", _plain)
