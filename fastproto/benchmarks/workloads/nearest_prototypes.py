"""The distances of each query's five nearest prototypes, without feature scores and with them."""

import torch
from torch import Tensor

import fastproto
from fastproto.benchmarks.workload import Workload, shapes
from fastproto.benchmarks.workloads import weighted_sqdist

BEST = 5


def _k(prototypes: Tensor) -> int:
    return min(BEST, len(prototypes))


def fused(query: Tensor, prototypes: Tensor, scores: Tensor | None = None) -> Tensor:
    return fastproto.nearest_prototypes(query, prototypes, _k(prototypes), scores)[0]


def _distances(query: Tensor, prototypes: Tensor, scores: Tensor | None) -> Tensor:
    if scores is not None:
        return weighted_sqdist.product(query, prototypes, scores)
    return torch.addmm(prototypes.square().sum(-1), query, prototypes.T, alpha=-2) + query.square().sum(-1, True)


def plain(query: Tensor, prototypes: Tensor, scores: Tensor | None = None) -> Tensor:
    return _distances(query, prototypes, scores).topk(_k(prototypes), largest=False).values


def norms_last(query: Tensor, prototypes: Tensor) -> Tensor:
    """`mm` + `topk`, with no other pass over the matrix."""
    shifted = torch.addmm(prototypes.square().sum(-1), query, prototypes.T, alpha=-2)
    return shifted.topk(_k(prototypes), largest=False).values + query.square().sum(-1, True)


def is_decided(query: Tensor, prototypes: Tensor, scores: Tensor | None = None) -> Tensor:
    """Whether a query's nearest prototypes, and the next one, are well apart in distance."""
    nearest = _distances(query, prototypes, scores).topk(min(BEST + 1, len(prototypes)), largest=False).values
    return (nearest.diff() > 1e-4 * nearest[:, 1:]).all(-1, keepdim=True)


def _workload(name: str, is_weighted: bool) -> Workload:
    return Workload(
        name,
        shapes({"Q": 25, "N": 5, "D": 230}, {"Q": 100, "N": 20, "D": 230}, {"Q": 1000, "N": 100_000, "D": 384}),
        lambda Q, N, D: [torch.randn(Q, D), torch.randn(N, D), *([torch.rand(N, D)] if is_weighted else [])],
        fused,
        plain,
        () if is_weighted else (norms_last,),
        (plain,),
        flops=lambda query, prototypes, *_: (4 if is_weighted else 2) * len(query) * prototypes.numel(),
        exact=plain,
        with_products=(plain if is_weighted else norms_last,),
        is_decided=is_decided,
    )


WORKLOADS = [_workload("nearest_prototypes", False), _workload("weighted_nearest_prototypes", True)]
