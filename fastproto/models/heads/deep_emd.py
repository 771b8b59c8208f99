"""DeepEMD, which compares two maps by the earth mover's distance between their positions."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.arguments import check_at_least
from fastproto.models.heads.base import Head
from fastproto.models.heads.maps import MapClasses, check_positive
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.emd import emd

# The authors' constants.
_LEAST_MASS = 1e-3 + 1e-5
_LEAST_SQUARED_LENGTH = 1e-16
_SHOTS_A_STEP = 4
_MOMENTUM = 0.9


class DeepEMDHead(Head):
    """The logit is the mean cosine between a query's and a class's positions, under the flow that makes it greatest.

    Each position is first centred on the mean of its features. Its mass is its dot product with the other map's mean,
    where that is positive. Gradients flow through both the cosines and the masses.

    With several shots, a class's map starts as their mean, and SGD then fits all classes' maps to classify the shots:
    the paper's structured fully connected layer. No gradient reaches the shots through that fit.

    From Zhang et al. 2020, "DeepEMD: Few-Shot Image Classification with Differentiable Earth Mover's Distance and
    Structured Classifiers". The defaults are those with which the authors evaluate.

    Args:
        temperature: multiplies the logits.
        epochs: passes over the shots, in a fixed random order. With 0, a class's map is the mean, and has a gradient.
        lr: the learning rate of those passes. The best one grows with the square of the features' length.
    """

    takes_maps = True
    transductive = False

    def __init__(self, temperature: float = 12.5, epochs: int = 100, lr: float = 100.0) -> None:
        super().__init__()
        check_positive("temperature", temperature)
        check_positive("lr", lr)
        check_at_least(0, epochs=epochs)
        self.temperature = temperature
        self.epochs = epochs
        self.lr = lr

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return _ClassMaps(support, support_mask, self)


class _ClassMaps(MapClasses):
    def __init__(self, support: Tensor, mask: Tensor | None, head: DeepEMDHead) -> None:
        super().__init__(support, mask)
        K, T, D = support.shape[-3:]
        self.temperature = head.temperature
        self.numbers_per_pair = T * (T + D // max(1, self.count))
        shots = self.support.to(torch.promote_types(support.dtype, torch.float32))
        self.maps = shots.sum(-3) / self.kept.sum(-1).clamp(min=1)[..., None, None]
        if K > 1 and head.epochs and self.maps.numel():
            N = self.count
            episodes = zip(
                self.maps.reshape(-1, N, T, D), shots.reshape(-1, N, K, T, D), self.kept.reshape(-1, N, K), strict=True
            )
            # As a decorator, `disable` would import the compiler in every program.
            fitted = torch.compiler.disable(_fitted) if torch.compiler.is_compiling() else _fitted
            self.maps = torch.stack([fitted(*episode, head) for episode in episodes]).view_as(self.maps)
        self.directions = _directions(self.maps)

    def scores(self, query: Tensor) -> Tensor:
        query = query.to(self.maps.dtype)
        return self.temperature * _matched(_directions(query), self.directions, *_masses(query, self.maps))


def _directions(maps: Tensor) -> Tensor:
    """Each position, centred and scaled to the length √D. One that has no direction gets no gradient."""
    D = maps.shape[-1]
    directions = functional.layer_norm(maps, (D,), eps=_LEAST_SQUARED_LENGTH / D)
    if not directions.requires_grad:
        return directions
    return directions * (torch.linalg.vector_norm(directions.detach(), dim=-1, keepdim=True) != 0)


def _masses(query: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the query's positions and of the class's, each (..., Q, N, T)."""

    def against(positions: Tensor, others: Tensor) -> Tensor:
        products = others.mean(-2) @ positions.flatten(-3, -2).mT
        return products.relu().unflatten(-1, positions.shape[-3:-1]) + _LEAST_MASS

    return against(query, maps).transpose(-3, -2), against(maps, query)


def _matched(query: Tensor, classes: Tensor, query_mass: Tensor, class_mass: Tensor) -> Tensor:
    """The mean cosine under the best flow, (..., Q, N), from the directions of both."""
    products = query.flatten(-3, -2) @ classes.flatten(-3, -2).mT
    costs = -products.unflatten(-1, classes.shape[-3:-1]).unflatten(-3, query.shape[-3:-1]).transpose(-3, -2)
    return emd(costs, query_mass, class_mass) / -query.shape[-1]


def _fitted(means: Tensor, shots: Tensor, kept: Tensor, head: DeepEMDHead) -> Tensor:
    """One episode's class maps, (N, T, D). As in the authors' code, the masses have no gradient here."""
    if kept.sum(-1).max() <= 1:
        return means
    order = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), without_autocast(shots):
        places, labels = kept.mT.nonzero().clone().unbind(1)
        shots = shots.detach()[labels, places]
        directions = _directions(shots)
        absent = torch.where(kept.any(-1), 0, -math.inf)
        maps = means.detach().clone().requires_grad_()
        velocity = None
        for _ in range(head.epochs):
            for some in torch.randperm(len(shots), generator=order, device="cpu").to(shots.device).split(_SHOTS_A_STEP):
                cosines = _matched(directions[some], _directions(maps), *_masses(shots[some], maps.detach()))
                loss = functional.cross_entropy(head.temperature * cosines + absent, labels[some])
                (gradient,) = torch.autograd.grad(loss, maps)
                velocity = gradient if velocity is None else velocity.lerp_(gradient, 1 - _MOMENTUM)
                maps.detach().sub_(velocity, alpha=head.lr)
    return maps.detach()
