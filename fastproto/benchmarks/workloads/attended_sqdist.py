"""The attended distance alone, and after the instance scores, as Proto-HATT uses it."""

import torch
from torch import Tensor

import fastproto
from fastproto.benchmarks.workload import Function, Workload, shapes, sweep
from fastproto.benchmarks.workloads import instance_scores
from fastproto.benchmarks.workloads.instance_scores import EPISODES


def plain(query: Tensor, support: Tensor, logits: Tensor, scores: Tensor) -> Tensor:
    prototypes = (support * logits.softmax(-1).unsqueeze(-1)).sum(2)
    return ((prototypes - query.unsqueeze(1)).pow(2) * scores).sum(-1)


def gram(query: Tensor, support: Tensor, logits: Tensor, scores: Tensor) -> Tensor:
    """The square multiplied out, with a K × K Gram matrix a class. It loses every digit far from the origin."""
    weights = logits.permute(1, 2, 0).softmax(1)
    weighted = support * scores.unsqueeze(1)
    cross = (weighted.flatten(0, 1) @ query.T).view(weights.shape)
    return (
        scores @ (query * query).T + (weights * torch.baddbmm(cross, weighted @ support.mT, weights, beta=-2)).sum(1)
    ).T


def chained(score: Function, distance: Function) -> Function:
    return lambda query, support, scores: distance(query, support, score(query, support), scores)


def flops(query: Tensor, support: Tensor, *_: Tensor) -> int:
    return 3 * len(query) * (support.numel() + support[:, 0].numel())


WORKLOADS = [
    Workload(
        "attended_sqdist",
        shapes(*EPISODES),
        lambda Q, N, K, D: [torch.randn(Q, D), torch.randn(N, K, D), torch.randn(Q, N, K), torch.rand(N, D)],
        fastproto.attended_sqdist,
        plain,
        (gram,),
        (plain,),
        flops,
        with_products=(gram,),
    ),
    Workload(
        "instance_attention",
        shapes(*EPISODES) | sweep(EPISODES[0]),
        lambda Q, N, K, D: [torch.randn(Q, D), torch.randn(N, K, D), torch.rand(N, D)],
        chained(fastproto.instance_scores, fastproto.attended_sqdist),
        chained(instance_scores.plain, plain),
        (chained(instance_scores.blocked, gram),),
        (chained(instance_scores.plain, plain), chained(instance_scores.plain, gram)),
        lambda query, support, _: instance_scores.flops(query, support) + flops(query, support),
    ),
]
