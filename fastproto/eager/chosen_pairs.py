"""Backward for the ops that choose a few rows for each query. It reads the chosen rows alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.eager.chunks import numbers_at_once
from fastproto.eager.common import kept_or_zero
from fastproto.eager.groups import sums_by_group
from fastproto.reference.dtypes import wide_dtype, widened


def pair_gradients(
    terms: Callable[..., Sequence[Any]], inputs: Sequence[Any], grad: Tensor, chosen: Tensor,
    needs: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """The gradients of the inputs marked in `needs`.

    Args:
        terms: takes some queries (Q, 1, D), their chosen rows (Q, C, D) of each other input, and the gradient
            (Q, C, 1). It gives what each pair adds to each input's gradient, (Q, C, D).
        inputs: the queries (..., Q, D), and tensors (..., S, D) or None.
        grad: (..., Q, C), of each query's C pairs.
        chosen: (..., Q, C), their rows. A negative one stands for no pair.
    """
    query = inputs[0]
    D = query.shape[-1]
    C = chosen.shape[-1]
    # Each pair is known by its rows in the flattened inputs, so a broadcast input's gradient is summed as it goes.
    given = {position: x for position, x in enumerate(inputs) if x is not None}
    tables = {position: x.reshape(-1, D) for position, x in given.items()}
    firsts = {position: _first_rows(x, chosen.shape[:-1]) for position, x in given.items()}
    query_rows = firsts.pop(0) + torch.arange(query.shape[-2], device=chosen.device).unsqueeze(-1)
    totals = {i: x.new_zeros(x.shape, dtype=wide_dtype(x.dtype)) for i, x in tables.items() if needs[i]}

    width = max(1, min(C, numbers_at_once(query) // D))
    height = max(1, numbers_at_once(query) // (width * D))
    operands = (x.flatten(0, -2).split(height) for x in (grad, chosen, query_rows, *firsts.values()))
    for some_grad, some_chosen, own_rows, *starts in zip(*operands, strict=True):
        for weights, block in zip(some_grad.split(width, 1), some_chosen.split(width, 1), strict=True):
            rows = {0: own_rows} | {i: start + block.clamp(min=0) for i, start in zip(firsts, starts, strict=True)}
            vectors = [_rows_of(tables[i], rows[i]) if i in given else None for i in range(len(inputs))]
            found = terms(*vectors, weights.unsqueeze(-1))
            for i, total in totals.items():
                term = kept_or_zero(found[i], (block >= 0).unsqueeze(-1))
                _add_rows(total, rows[i].flatten(), term.sum(1) if i == 0 else term.flatten(0, 1))
    return [total.view(given[i].shape).to(given[i].dtype) for i, total in totals.items()]


def _first_rows(x: Tensor, queries: torch.Size) -> Tensor:
    """For each of the queries (..., Q), the row at which its element of the batch starts in the flattened `x`."""
    elements = torch.arange(math.prod(x.shape[:-2]), device=x.device).view(*x.shape[:-2], 1, 1)
    return (x.shape[-2] * elements).expand(*queries, 1)


def _rows_of(table: Tensor, index: Tensor) -> Tensor:
    return widened(table.index_select(0, index.flatten())).view(*index.shape, -1)


def _add_rows(total: Tensor, rows: Tensor, terms: Tensor) -> None:
    """`index_add_`. Terms that outnumber the rows are summed apart first, since one long sum would lose digits."""
    if len(rows) <= len(total):
        total.index_add_(0, rows, terms)
    else:
        total.add_(sums_by_group(terms, rows, len(total)))
