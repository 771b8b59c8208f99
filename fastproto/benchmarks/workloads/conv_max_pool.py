import torch
from torch import Tensor
from torch.nn import functional

import fastproto
from fastproto.benchmarks.workload import Workload, sentence_mask, shapes
from fastproto.devices import chunk_size

SENTENCES_A_BLOCK = 100  # on a CPU


def make(M: int, T: int, E: int, D: int) -> list[Tensor]:
    return [torch.randn(M, T, E), torch.randn(D, E, 3) / (3 * E) ** 0.5, torch.randn(D), sentence_mask(M, T=T)]


def plain(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    states = functional.conv1d((x * mask.unsqueeze(-1)).mT, weight, bias, padding=1).relu()
    return (states * mask.unsqueeze(1)).max(-1).values


def packed_maxima(tokens: Tensor, keep: Tensor, lengths: Tensor, columns: Tensor) -> Tensor:
    """The convolution at the kept tokens, and its maximum over each of the runs of them that `lengths` gives."""
    rows = functional.pad(tokens, (0, 0, 1, 1)).flatten(0, 1)
    places = functional.pad(keep, (0, 2)).flatten().nonzero()
    windows = rows.index_select(0, (places + torch.arange(3, device=keep.device)).flatten()).view(len(places), -1)
    every = torch.arange(len(places), device=keep.device)
    return functional.embedding_bag(every, windows @ columns, lengths.cumsum(0) - lengths, mode="max")


def packed(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """One product over the kept tokens' windows and embedding_bag's maximum, in blocks that stay in the cache."""
    columns = weight.mT.flatten(1).T
    size = chunk_size(SENTENCES_A_BLOCK, x.device)
    blocks = zip(x.split(size), mask.split(size), strict=True)
    parts = [packed_maxima(tokens * keep.unsqueeze(-1), keep, keep.sum(1), columns) for tokens, keep in blocks]
    return (torch.cat(parts) + bias).relu()


def channels_last(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """The convolution in the layout that needs no reordering, in blocks."""
    images = (x * mask.unsqueeze(-1)).mT.unsqueeze(2)
    penalty = torch.where(mask, 0, -torch.inf).to(x.dtype).unsqueeze(-1)
    size = chunk_size(SENTENCES_A_BLOCK, x.device)
    parts = [
        functional.conv2d(part, weight.unsqueeze(2), padding=(0, 1)).squeeze(2).mT.add(added).amax(1)
        for part, added in zip(images.split(size), penalty.split(size), strict=True)
    ]
    return (torch.cat(parts) + bias).relu()


def has_clear_winner(states: Tensor, mask: Tensor) -> Tensor:
    """Whether a filter's best token is well ahead of the next, and its state well away from ReLU's bend."""
    best, second = states.masked_fill(~mask.unsqueeze(1), -torch.inf).topk(2).values.unbind(-1)
    return (best - second > 0.01) & (best.abs() > 0.01)


def is_decided(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    return has_clear_winner(functional.conv1d((x * mask.unsqueeze(-1)).mT, weight, bias, padding=1), mask)


WORKLOADS = [
    Workload(
        "conv_max_pool",
        shapes(*({"M": M, "T": 40, "E": 60, "D": 230} for M in (50, 200, 800))),
        make,
        fastproto.conv_max_pool,
        plain,
        (packed, channels_last),
        (plain,),
        flops=lambda x, weight, _, mask: 2 * int(mask.sum()) * weight.numel(),
        with_products=(packed,),
        is_decided=is_decided,
    )
]
