import torch
from torch import Tensor
from torch.nn.functional import linear

import fastproto
from fastproto.benchmarks.workload import Workload, shapes
from fastproto.devices import chunk_size


def make(Q: int, N: int, K: int, D: int, H: int) -> list[Tensor]:
    return [torch.randn(Q, D), torch.randn(N, K, D), torch.randn(H, 4 * D) / (4 * D) ** 0.5, torch.randn(H)]


def plain(query: Tensor, support: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    q, s = torch.broadcast_tensors(query[:, None, None], support)
    return linear(torch.cat([s, q, (s - q).abs(), s * q], -1), weight, bias).tanh().sum(-1)


def split(query: Tensor, support: Tensor, weight: Tensor, bias: Tensor, pairs: int | None = None) -> Tensor:
    """Applies the weight's s and q blocks once a vector. With `pairs`, queries go in blocks that stay in the cache."""
    for_shots, for_query, gap_weights, product_weights = weight.T.chunk(4)
    shots = support.flatten(0, 1)
    shot_terms = shots @ for_shots
    query_terms = torch.addmm(bias, query, for_query)
    size = len(query) if pairs is None else max(1, pairs // len(shots))
    scores = []
    for q, terms in zip(query.unsqueeze(1).split(size), query_terms.unsqueeze(1).split(size), strict=True):
        hidden = (terms + shot_terms).flatten(0, 1).addmm_((shots - q).abs().flatten(0, 1), gap_weights)
        scores.append(hidden.addmm_((shots * q).flatten(0, 1), product_weights).tanh_().sum(-1))
    return torch.cat(scores).view(len(query), *support.shape[:2])


def blocked(query: Tensor, support: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return split(query, support, weight, bias, chunk_size(4096, query.device))


WORKLOADS = [
    Workload(
        "multi_cross_scores",
        shapes(*({"Q": Q, "N": N, "K": 5, "D": 230, "H": 230} for Q, N in [(25, 5), (100, 20), (100, 100)])),
        make,
        fastproto.multi_cross_scores,
        plain,
        (blocked,),
        (split,),
        flops=lambda query, support, weight, _: 4 * len(query) * support.numel() * len(weight),
        with_products=(blocked,),
    )
]
