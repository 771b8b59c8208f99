import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import fastproto
from fastproto.benchmarks.workload import Function, Workload, sentence_mask, shapes
from fastproto.devices import chunk_size


def plain_max(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(~mask.unsqueeze(-1), -math.inf).max(1).values


def plain_avg(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)


def blocked_max(x: Tensor, mask: Tensor) -> Tensor:
    """Blocks of sentences, so that the masked copy stays in the cache."""
    bias = torch.where(mask, 0, -math.inf).to(x.dtype).unsqueeze(-1)
    size = chunk_size(128, x.device)
    return torch.cat([(a + b).amax(1) for a, b in zip(x.split(size), bias.split(size), strict=True)])


def product_avg(x: Tensor, mask: Tensor) -> Tensor:
    return torch.bmm((mask / mask.sum(1, keepdim=True)).to(x.dtype).unsqueeze(1), x).squeeze(1)


def bag(mode: str) -> Function:
    """embedding_bag over the kept tokens, which like fastproto never reads padding."""

    def pool(x: Tensor, mask: Tensor) -> Tensor:
        lengths = mask.sum(1)
        return embedding_bag(mask.flatten().nonzero()[:, 0], x.flatten(0, 1), lengths.cumsum(0) - lengths, mode=mode)

    return pool


def joined(first: Function, second: Function) -> Function:
    return lambda x, mask: torch.cat([first(x, mask), second(x, mask)], -1)


def workload(name: str, plain: Function, algebra: tuple[Function, ...], outputs: int) -> Workload:
    return Workload(
        name,
        shapes(*({"M": M, "T": 40, "D": D} for M, D in [(50, 230), (200, 230), (2000, 200)])),
        lambda M, T, D: [torch.randn(M, T, D), sentence_mask(M, T=T)],
        getattr(fastproto, name),
        plain,
        algebra,
        (plain,),
        flops=lambda x, mask: outputs * int(mask.sum()) * x.shape[-1],
        traffic=lambda x, mask: (int(mask.sum()) + outputs * len(x)) * x.shape[-1] * x.element_size(),
        exact=plain,  # amax would share the gradient among equal maxima, which are common in bfloat16
    )


WORKLOADS = [
    workload("masked_max_pool", plain_max, (blocked_max, bag("max")), 1),
    workload("masked_avg_pool", plain_avg, (product_avg, bag("mean")), 1),
    workload(
        "masked_max_avg_pool",
        joined(plain_max, plain_avg),
        (joined(blocked_max, product_avg), joined(blocked_max, bag("mean")), joined(bag("max"), bag("mean"))),
        2,
    ),
]
