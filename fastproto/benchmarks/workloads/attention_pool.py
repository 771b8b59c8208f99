import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import fastproto
from fastproto.benchmarks.workload import Workload, sentence_mask, shapes


def weights_of(logits: Tensor, mask: Tensor) -> Tensor:
    return logits.masked_fill(~mask, -math.inf).softmax(-1)


def plain(x: Tensor, logits: Tensor, mask: Tensor) -> Tensor:
    return (weights_of(logits, mask).unsqueeze(-1) * x).sum(1)


def product(x: Tensor, logits: Tensor, mask: Tensor) -> Tensor:
    return torch.bmm(weights_of(logits, mask).unsqueeze(1), x).squeeze(1)


def bag(x: Tensor, logits: Tensor, mask: Tensor) -> Tensor:
    """embedding_bag over the kept tokens, which like fastproto never reads padding."""
    lengths = mask.sum(1)
    kept = mask.flatten().nonzero()[:, 0]
    weights = weights_of(logits, mask).flatten()[kept]
    return embedding_bag(kept, x.flatten(0, 1), lengths.cumsum(0) - lengths, mode="sum", per_sample_weights=weights)


WORKLOADS = [
    Workload(
        "attention_pool",
        shapes(*({"M": M, "T": 40, "D": 230} for M in (50, 200, 2000))),
        lambda M, T, D: [torch.randn(M, T, D), torch.randn(M, T), sentence_mask(M, T=T)],
        fastproto.attention_pool,
        plain,
        (product, bag),
        (plain,),
        flops=lambda x, _, mask: 2 * int(mask.sum()) * x.shape[-1],
        traffic=lambda x, _, mask: (int(mask.sum()) + len(x)) * x.shape[-1] * x.element_size(),
    )
]
