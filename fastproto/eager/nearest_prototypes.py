"""The search: the distances to one block of classes after another are merged into each query's best."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto import reference
from fastproto.eager import weighted_sqdist
from fastproto.eager.chosen_pairs import pair_gradients
from fastproto.eager.chunks import Chunks
from fastproto.eager.common import Passes

_CLASSES_AT_ONCE = 1 << 13
_TILE = 32  # neighbouring classes, of which the selection first looks at the nearest alone

_INPUTS = ("Q D", "N D", "N D")
_CHUNKS = Chunks(_INPUTS, ("Q k", "Q k"), "Q", lambda Q, N, D, k: Q * min(N, max(k, _CLASSES_AT_ONCE)), room=16)


def _smallest(distances: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`reference.smallest` without sorting everything: the k best lie in the k tiles whose own best are the best."""
    count = distances.shape[-1]
    if count < 2 * k * _TILE:
        return reference.smallest(distances, k)
    in_tiles = count - count % _TILE
    _, tiles = _smallest(distances[..., :in_tiles].unflatten(-1, (-1, _TILE)).amin(-1), k)
    places = (_TILE * tiles.sort().values.unsqueeze(-1) + torch.arange(_TILE, device=tiles.device)).flatten(-2)
    left_over = torch.arange(in_tiles, count, device=tiles.device).expand(*places.shape[:-1], -1)
    places = torch.cat([places, left_over], -1)
    best, chosen = reference.smallest(distances.gather(-1, places), k)
    return best, places.gather(-1, chosen)


def _forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> None:
    query, prototypes, scores, _ = args
    N = prototypes.shape[-2]
    k = outputs[0].shape[-1]
    by_products = weighted_sqdist.takes_products(query, prototypes, scores, outputs[0].shape[:-1].numel() * N)

    def search(query: Tensor, prototypes: Tensor, scores: Tensor | None, distances: Tensor, indices: Tensor) -> None:
        step = min(N, max(k, _CLASSES_AT_ONCE))
        room = distances.new_empty(*distances.shape[:-1], step)
        for start in range(0, N, step):
            of_classes = [x if x is None else x[..., start : start + step, :] for x in (prototypes, scores)]
            block = room[..., : min(step, N - start)]
            weighted_sqdist.fill([query, *of_classes], block, by_products)
            best, classes = _smallest(block, k)
            if start:
                best, places = reference.smallest(torch.cat([distances, best], -1), k)
                classes = torch.cat([indices, classes + start], -1).gather(-1, places)
            distances.copy_(best)
            indices.copy_(classes)

    _CHUNKS.fill(search, args[:3], outputs)


def distance_terms(query: Tensor, prototypes: Tensor, scores: Tensor | None, grad: Tensor) -> tuple[Any, ...]:
    """For `pair_gradients`."""
    differences = query - prototypes
    pulls = differences * grad
    if scores is None:
        return pulls.mul_(2), -pulls, None
    for_query = (pulls * scores).mul_(2)
    return for_query, -for_query, pulls.mul_(differences)


def _backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: None) -> list[Tensor]:
    grad, classes = grads
    return pair_gradients(distance_terms, args[:3], grad, classes, needs)


PASSES = Passes(_forward, _backward)
