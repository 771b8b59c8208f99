import torch
from torch import Tensor

import fastproto
from fastproto.benchmarks.workload import Workload, shapes
from fastproto.devices import chunk_size

EPISODES = [{"Q": Q, "N": N, "K": 5, "D": 230} for Q, N in [(25, 5), (100, 20), (400, 100)]]
TANH_FLOPS = 21  # the product, two clamps, a square, two quartics, a division and the sum


def plain(query: Tensor, support: Tensor) -> Tensor:
    return torch.tanh(query[:, None, None] * support).sum(-1)


def blocked(query: Tensor, support: Tensor) -> Tensor:
    """Blocks of queries, so that the product stays in the cache."""
    size = max(1, chunk_size(1 << 20, query.device) // support.numel())
    return torch.cat([(block[:, None, None] * support).tanh_().sum(-1) for block in query.split(size)])


def flops(query: Tensor, support: Tensor) -> int:
    return TANH_FLOPS * len(query) * support.numel()


WORKLOADS = [
    Workload(
        "instance_scores",
        shapes(*EPISODES),
        lambda Q, N, K, D: [torch.randn(Q, D), torch.randn(N, K, D)],
        fastproto.instance_scores,
        plain,
        (blocked,),
        (plain,),
        flops,
    )
]
