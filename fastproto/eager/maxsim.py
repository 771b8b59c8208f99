"""`class_scores` takes the tokens of a chunk of the queries for its queries, and a class's tokens for its shots."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.eager import class_scores
from fastproto.eager.chunks import Chunks
from fastproto.eager.common import as_column, in_chunks, kept_or_zero
from fastproto.reference.by_class import flat_shots
from fastproto.reference.dtypes import widened

# A chunk holds its tokens, and a score and k winners for each query token and class.
CHUNKS = Chunks(
    ("Q Tq D", "N Ts D", "Q Tq", "N Ts", "k"),
    ("Q N",),
    "Q N",
    lambda Q, Tq, N, Ts, D, k: Q * Tq * N * k + (Q * Tq + N * Ts) * D,
    room=4,
)


def _as_class_scores(
    query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None, slots: Tensor, metric: str
) -> list[Any]:
    """The arguments of its passes."""
    tokens = widened(kept_or_zero(query, as_column(query_mask))).flatten(-3, -2)
    shots, labels, classes = flat_shots(widened(support), None, support_mask, None)
    return [tokens, shots, labels, slots.new_empty(classes), 1.0, metric, "topk", slots.shape[-1]]


def token_scores(*args: Any) -> Tensor:
    """What each query token adds for each class, (..., Q, Tq, N), from the op's arguments."""
    query, support, query_mask, *_ = args
    flat = tokens, shots, labels, *_ = _as_class_scores(*args)
    batch = torch.broadcast_shapes(tokens.shape[:-2], shots.shape[:-2], labels.shape[:-1])
    of_tokens = tokens.new_empty(*batch, tokens.shape[-2], support.shape[-3])
    class_scores.PASSES.forward(flat, [of_tokens], False)
    return kept_or_zero(of_tokens.unflatten(-2, query.shape[-3:-1]), as_column(query_mask))


def _scores(*args: Any) -> Tensor:
    support_mask = args[3]
    totals = token_scores(*args).sum(-2)
    return totals if support_mask is None else totals.where(support_mask.bool().any(-1).unsqueeze(-2), -math.inf)


def _gradients(
    needs: Sequence[bool], query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None,
    slots: Tensor, grad: Tensor, metric: str,
) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
    keep = as_column(query_mask)
    of_tokens = kept_or_zero(grad.unsqueeze(-2).expand(*grad.shape[:-1], query.shape[-2], -1), keep)
    flat = _as_class_scores(query, support, query_mask, support_mask, slots, metric)
    found = class_scores.PASSES.backward(flat, [of_tokens.flatten(-3, -2)], [*needs[:2], False, False], None)
    return (
        kept_or_zero(found[0].unflatten(-2, query.shape[-3:-1]), keep) if needs[0] else None,
        found[-1].unflatten(-2, support.shape[-3:-1]) if needs[1] else None,
    )


PASSES = in_chunks(CHUNKS, _scores, _gradients)
