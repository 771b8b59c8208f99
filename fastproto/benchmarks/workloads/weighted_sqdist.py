import torch
from torch import Tensor

import fastproto
from fastproto.benchmarks.workload import Workload, shapes, sweep


def plain(query: Tensor, prototypes: Tensor, scores: Tensor) -> Tensor:
    return ((query.unsqueeze(1) - prototypes).pow(2) * scores).sum(-1)


def product(query: Tensor, prototypes: Tensor, scores: Tensor) -> Tensor:
    """z q² − 2 z c q + z c² as one matrix product. It loses every digit far from the origin."""
    weighted = scores * prototypes
    left = torch.cat([query * query, query], 1)
    right = torch.cat([scores, -2 * weighted], 1)
    return torch.addmm((weighted * prototypes).sum(-1), left, right.T)


WORKLOADS = [
    Workload(
        "weighted_sqdist",
        shapes(*({"Q": Q, "N": N, "D": 230} for Q, N in [(25, 5), (100, 20), (1000, 1000)]))
        | {"narrow": {"Q": 800, "N": 800, "D": 32}}  # the Gaussians of CONTaiNER's loss
        | sweep({"Q": 100, "D": 230}),
        lambda Q, N, D: [torch.randn(Q, D), torch.randn(N, D), torch.rand(N, D)],
        fastproto.weighted_sqdist,
        plain,
        (product,),
        (plain, product),
        flops=lambda query, prototypes, _: 4 * len(query) * prototypes.numel(),
        with_products=(product,),
    )
]
