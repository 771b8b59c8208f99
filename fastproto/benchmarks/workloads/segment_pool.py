"""The mean of each tag's tokens, where one tag holds most of them."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import fastproto
from fastproto.benchmarks.workload import Workload, shapes, uneven_labels

TAGS = 13


def _counts(labels: Tensor) -> Tensor:
    return labels.new_zeros(TAGS).index_add_(0, labels, torch.ones_like(labels))


def index_add(x: Tensor, labels: Tensor) -> Tensor:
    return x.new_zeros(TAGS, x.shape[1]).index_add_(0, labels, x) / _counts(labels).unsqueeze(1)


def one_hot_product(x: Tensor, labels: Tensor) -> Tensor:
    members = labels == torch.arange(TAGS, device=x.device).unsqueeze(1)
    return members.to(x.dtype) @ x / _counts(labels).unsqueeze(1)


def bag(x: Tensor, labels: Tensor) -> Tensor:
    counts = _counts(labels)
    return embedding_bag(labels.argsort(), x, counts.cumsum(0) - counts, mode="mean")


WORKLOADS = [
    Workload(
        "segment_pool",
        shapes({"S": 200, "D": 230}, {"S": 2000, "D": 230}, {"S": 100_000, "D": 768}),
        lambda S, D: [torch.randn(S, D), uneven_labels(S, TAGS)],
        lambda x, labels: fastproto.segment_pool(x, labels, TAGS),
        index_add,
        (one_hot_product, bag),
        (index_add,),
        flops=lambda x, _: x.numel(),
    )
]
