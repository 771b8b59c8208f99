"""Every query (Q, T, D) against every class, whose K sentences are joined: (N, K · T, D)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import fastproto
from bench.workload import Workload, sentence_mask, shapes

Pair = tuple[Tensor, Tensor]


def make(Q: int, N: int, K: int, T: int, D: int) -> list[Tensor]:
    """The scores have a spread of 1: sharper ones would slow the baselines with subnormal weights."""
    query = torch.randn(Q, 1, T, D) * D ** (-0.25)
    support = torch.randn(1, N, K * T, D) * D ** (-0.25)
    return [query, support, sentence_mask(Q, 1, T=T), sentence_mask(1, N, K, T=T).flatten(-2)]


def plain(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor) -> Pair:
    pairs = len(query), support.shape[1]
    query, support = (x.expand(*pairs, -1, -1).contiguous() for x in (query, support))
    rows = query_mask.unsqueeze(-1)
    columns = support_mask.unsqueeze(-1)
    scores = query @ support.mT + 1000 * (rows & columns.mT)
    return scores.softmax(-1) @ support * rows, scores.mT.softmax(-1) @ query * columns


def products(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor) -> Pair:
    """Three large products that expand neither input, with the masks applied to the weights."""
    (Q, _, Tq, D) = query.shape
    (_, N, Ts, _) = support.shape
    rows = query_mask.view(Q, Tq, 1, 1)
    columns = support_mask.view(N, Ts)
    scores = (query.view(-1, D) @ support.view(-1, D).T).view(Q, Tq, N, Ts)
    along_support = (scores + torch.where(columns, 0, -math.inf).to(scores.dtype)).softmax(-1) * rows
    along_query = (scores + torch.where(rows, 0, -math.inf).to(scores.dtype)).softmax(1) * columns
    for_query = torch.bmm(along_support.view(Q * Tq, N, Ts).transpose(0, 1), support[0]).view(N, Q, Tq, D)
    return for_query.transpose(0, 1), torch.bmm(along_query.view(Q, Tq, -1).mT, query[:, 0]).view(Q, N, Ts, D)


def sdpa_twice(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor) -> Pair:
    pairs = len(query), support.shape[1]
    query, support = (x.expand(*pairs, -1, -1) for x in (query, support))
    for_query = scaled_dot_product_attention(query, support, support, support_mask.unsqueeze(-2), scale=1)
    for_support = scaled_dot_product_attention(support, query, query, query_mask.unsqueeze(-2), scale=1)
    return for_query * query_mask.unsqueeze(-1), for_support * support_mask.unsqueeze(-1)


WORKLOADS = [
    Workload(
        "cross_attention",
        shapes(*({"Q": Q, "N": N, "K": 5, "T": 40, "D": 200} for Q, N in [(25, 5), (20, 20), (50, 10)])),
        make,
        fastproto.cross_attention,
        plain,
        (products, sdpa_twice),
        (plain, products),
        flops=lambda query, _, query_mask, support_mask: (
            6 * int(query_mask.sum()) * int(support_mask.sum()) * query.shape[-1]
        ),
    )
]
