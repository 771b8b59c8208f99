"""Every query against every class, whose sentences are joined; and separate pairs of long sequences."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import fastproto
from fastproto.benchmarks.workload import Workload, sentence_mask, shapes

Pair = tuple[Tensor, Tensor]


def make(Q: int, N: int, Tq: int, Ts: int, D: int) -> list[Tensor]:
    """The scores have a spread of 1: sharper ones would slow the baselines with subnormal weights."""
    query = torch.randn(Q, 1, Tq, D) * D ** (-0.25)
    support = torch.randn(1, N, Ts, D) * D ** (-0.25)
    sentences = sentence_mask(1, N, -(-Ts // Tq), T=min(Tq, Ts))
    return [query, support, sentence_mask(Q, 1, T=Tq), sentences.flatten(-2)[..., :Ts].contiguous()]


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


def paired_plain(query: Tensor, support: Tensor) -> Pair:
    scores = query @ support.mT
    return scores.softmax(-1) @ support, scores.mT.softmax(-1) @ query


def paired_columns(query: Tensor, support: Tensor) -> Pair:
    """The second softmax runs down the columns, which saves a transposed copy."""
    scores = query @ support.mT
    return scores.softmax(-1) @ support, scores.softmax(-2).mT @ query


def paired_sdpa(query: Tensor, support: Tensor) -> Pair:
    query, support = query.unsqueeze(0), support.unsqueeze(0)  # the fused kernel needs four dimensions
    for_query = scaled_dot_product_attention(query, support, support, scale=1)
    return for_query[0], scaled_dot_product_attention(support, query, query, scale=1)[0]


WORKLOADS = [
    Workload(
        "cross_attention",
        shapes(*({"Q": Q, "N": N, "Tq": 40, "Ts": 200, "D": 200} for Q, N in [(25, 5), (20, 20), (50, 10)])),
        make,
        fastproto.cross_attention,
        plain,
        (products, sdpa_twice),
        (plain, products),
        flops=lambda query, _, query_mask, support_mask: (
            6 * int(query_mask.sum()) * int(support_mask.sum()) * query.shape[-1]
        ),
        with_products=(products,),
    )
]
PAIRED = Workload(
    "paired_cross_attention",
    shapes(
        *({"pairs": pairs, "Tq": T, "Ts": T, "D": D} for pairs, T, D in [(8, 64, 128), (8, 128, 128), (8, 512, 768)])
    )
    | {"long": {"pairs": 1, "Tq": 4096, "Ts": 4096, "D": 128}},
    lambda pairs, Tq, Ts, D: [torch.randn(pairs, T, D) * D ** (-0.25) for T in (Tq, Ts)],
    fastproto.cross_attention,
    paired_plain,
    (paired_columns, paired_sdpa),
    (paired_plain,),
    flops=lambda query, support: 6 * query.numel() * support.shape[1],
    with_products=(paired_columns,),
)
