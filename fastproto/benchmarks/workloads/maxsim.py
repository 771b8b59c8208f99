"""`maxsim` on padded sentences, as FastFit and ColBERT use it."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

import fastproto
from fastproto.benchmarks.workload import Workload, sentence_mask, shapes
from fastproto.benchmarks.workloads.class_scores import in_chunks
from fastproto.eager.common import first_maxima


def make(Q: int, N: int, Tq: int, Ts: int, D: int, k: int) -> list[Tensor]:
    """The last argument says k by its length."""
    tokens = [normalize(torch.randn(rows, T, D), dim=-1) for rows, T in [(Q, Tq), (N, Ts)]]
    support_mask = sentence_mask(N, T=Ts) | (torch.arange(Ts) < k)
    return [*tokens, sentence_mask(Q, T=Tq), support_mask, torch.zeros(min(k, Ts), dtype=torch.bool)]


def fused(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor, slots: Tensor) -> Tensor:
    return fastproto.maxsim(query, support, query_mask, support_mask, k=len(slots))


def _sum_of_best(scores: Tensor, k: int, dim: int) -> Tensor:
    return scores.amax(dim) if k == 1 else scores.topk(k, dim, sorted=False).values.sum(dim)


def plain(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor, slots: Tensor) -> Tensor:
    scores = torch.einsum("qad,nbd->qnab", query, support).masked_fill(~support_mask[:, None], -torch.inf)
    best = scores.max(-1).values if len(slots) == 1 else scores.topk(len(slots)).values.sum(-1)
    return (best * query_mask[:, None]).sum(-1)


def _filled(support: Tensor, support_mask: Tensor, k: int) -> tuple[Tensor, Tensor | None]:
    """The classes' tokens as rows, and what to add to their scores. For a maximum, padding repeats the first token."""
    if k == 1:
        return support.where(support_mask.unsqueeze(-1), support[:, :1]).flatten(0, 1), None
    return support.flatten(0, 1), torch.where(support_mask, 0, -torch.inf).to(support.dtype).view(-1, 1)


def chunks(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor, slots: Tensor) -> Tensor:
    """One product for a chunk of the query tokens, with a column for each, so that maxima take whole rows."""
    rows, bias = _filled(support, support_mask, len(slots))

    def best(tokens: Tensor) -> Tensor:
        scores = rows @ tokens.T if bias is None else torch.addmm(bias, rows, tokens.T)
        return _sum_of_best(scores.unflatten(0, support.shape[:2]), len(slots), 1).T

    of_tokens = in_chunks(best, query.flatten(0, 1), len(rows)).unflatten(0, query.shape[:2])
    return (of_tokens * query_mask.unsqueeze(-1)).sum(1)


def _kept_tokens(query: Tensor, query_mask: Tensor) -> tuple[Tensor, Tensor]:
    """The rows, and the query of each."""
    kept = query_mask.flatten().nonzero().flatten()
    return query.flatten(0, 1).index_select(0, kept), kept // query.shape[1]


def _classes(support: Tensor, support_mask: Tensor) -> list[Tensor]:
    return [tokens[:length] for tokens, length in zip(support, support_mask.sum(-1).tolist(), strict=True)]


def unpadded(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor, slots: Tensor) -> Tensor:
    """A product for each class, of kept tokens alone."""
    tokens, owners = _kept_tokens(query, query_mask)
    columns = tokens.T.contiguous()
    best = torch.stack([_sum_of_best(rows @ columns, len(slots), 0) for rows in _classes(support, support_mask)], 1)
    return best.new_zeros(len(query), len(support)).index_add(0, owners, best)


def winners(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor, slots: Tensor) -> Tensor:
    """Finds the winners as `unpadded` would, without autograd, and scores them again: backward has no large product."""
    (N, Ts, _), k = support.shape, len(slots)
    tokens, owners = _kept_tokens(query, query_mask)
    columns = tokens.detach().T.contiguous()
    products = (rows @ columns for rows in _classes(support.detach(), support_mask))
    found = [first_maxima(scores)[1] if k == 1 else scores.topk(k, 0, sorted=False).indices for scores in products]
    rows = torch.stack(found).permute(2, 0, 1) + Ts * torch.arange(N, device=query.device).unsqueeze(-1)
    sums = embedding_bag(rows.reshape(-1, k), support.flatten(0, 1), mode="sum").view(len(tokens), N, -1)
    best = torch.bmm(sums, tokens.unsqueeze(-1)).squeeze(-1)
    return best.new_zeros(len(query), N).index_add(0, owners, best)


def is_decided(query: Tensor, support: Tensor, query_mask: Tensor, support_mask: Tensor, slots: Tensor) -> Tensor:
    """Whether the last winner of each of a query's tokens is well ahead of the class's next token."""

    def gaps(rows: Tensor) -> Tensor:
        if len(rows) == len(slots):
            return query.new_ones(query.shape[:2])
        return -(query @ rows.T).topk(len(slots) + 1).values.diff()[..., -1]

    return torch.stack([((gaps(rows) > 1e-5) | ~query_mask).all(-1) for rows in _classes(support, support_mask)], 1)


def _workload(name: str, *sizes: tuple[int, int, int, int]) -> Workload:
    return Workload(
        name,
        shapes(*({"Q": Q, "N": N, "Tq": Tq, "Ts": Ts, "D": 128, "k": 1} for Q, N, Tq, Ts in sizes)),
        make,
        fused,
        plain,
        (unpadded, chunks, winners),
        (plain,),
        flops=lambda query, _, query_mask, support_mask, __: (
            2 * int(query_mask.sum()) * int(support_mask.sum()) * query.shape[-1]
        ),
        with_products=(unpadded,),
        is_decided=is_decided,
    )


WORKLOADS = [_workload("maxsim", (25, 5, 32, 32), (100, 20, 32, 32), (128, 128, 32, 32))]
COLBERT = _workload("colbert", (1, 100, 32, 180), (16, 16, 32, 180), (64, 64, 32, 180))
