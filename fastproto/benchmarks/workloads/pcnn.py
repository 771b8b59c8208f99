"""`conv_max_pool` as PCNN uses it: the entities cut a sentence into three segments, and each has its own maximum."""

import torch
from torch import Tensor
from torch.nn import functional

import fastproto
from fastproto.benchmarks.workload import Workload, shapes
from fastproto.benchmarks.workloads import conv_max_pool
from fastproto.devices import chunk_size


def make(M: int, T: int, E: int, D: int) -> list[Tensor]:
    """As in the published model, the convolution reads the padding too. Only a tiny sentence has an empty segment."""
    x, weight, bias, mask = conv_max_pool.make(M, T, E, D)
    cuts = (torch.rand(M, 2) * 0.3 + torch.tensor([0.15, 0.55])) * mask.sum(1, keepdim=True)
    segment = (torch.arange(T) >= cuts.unsqueeze(-1)).sum(1, keepdim=True)
    return [x, weight, bias, mask.unsqueeze(1) & (segment == torch.arange(3).unsqueeze(-1))]


def fused(x: Tensor, weight: Tensor, bias: Tensor, segments: Tensor) -> Tensor:
    return fastproto.conv_max_pool(x, weight, bias, pool_mask=segments)


def plain(x: Tensor, weight: Tensor, bias: Tensor, segments: Tensor) -> Tensor:
    """The tokens outside a segment are lowered by 100."""
    states = functional.conv1d(x.mT, weight, bias, padding=1)
    penalties = -100 * (~segments).to(x.dtype)
    return torch.stack([(states + penalty.unsqueeze(1)).relu().max(-1).values for penalty in penalties.unbind(1)], 1)


def packed(x: Tensor, weight: Tensor, bias: Tensor, segments: Tensor) -> Tensor:
    """One product over the pooled tokens' windows and embedding_bag's maximum, in blocks that stay in the cache."""
    columns = weight.mT.flatten(1).T
    size = chunk_size(conv_max_pool.SENTENCES_A_BLOCK, x.device)
    blocks = zip(x.split(size), segments.split(size), strict=True)
    maxima = [conv_max_pool.packed_maxima(tokens, own.any(1), own.sum(2).flatten(), columns) for tokens, own in blocks]
    return (torch.cat(maxima) + bias).relu().view(len(x), 3, -1)


def is_decided(x: Tensor, weight: Tensor, bias: Tensor, segments: Tensor) -> Tensor:
    states = functional.conv1d(x.mT, weight, bias, padding=1)
    return torch.stack([conv_max_pool.has_clear_winner(states, segment) for segment in segments.unbind(1)], 1)


WORKLOADS = [
    Workload(
        "pcnn",
        shapes(*({"M": M, "T": 40, "E": 60, "D": 230} for M in (50, 200, 800))),
        make,
        fused,
        plain,
        (packed,),
        (plain,),
        flops=lambda x, weight, _, segments: 2 * int(segments.sum()) * weight.numel(),
        with_products=(packed,),
        is_decided=is_decided,
    )
]
