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
    terms: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Any], grad: Tensor, chosen: Tensor,
    needs: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """The gradients of the inputs marked in `needs`.

    Args:
        terms: takes the queries (..., Q, 1, D), the chosen rows (..., Q, C, D) of each other input, and the gradient
            (..., Q, C, 1). It gives what each pair adds to each input's gradient, (..., Q, C, D).
        inputs: the queries (..., Q, D), and tensors (..., S, D) or None.
        grad: (..., Q, C), of each query's C pairs.
        chosen: (..., Q, C), their rows. A negative one stands for no pair.
    """
    query = inputs[0]
    *batch, Q, C = chosen.shape
    D = query.shape[-1]
    # Each pair is known by its rows in the flattened inputs, so a broadcast input's gradient is summed as it goes.
    own_rows = torch.arange(Q, device=chosen.device).unsqueeze(-1)
    tables = [x if x is None else x.reshape(-1, D) for x in inputs]
    firsts = [x if x is None else _first_rows(x).expand(*batch, Q, 1).reshape(-1, 1) for x in inputs]
    queries = (firsts[0] + own_rows.expand(*batch, Q, 1).reshape(-1, 1)).flatten()
    totals = {i: x.new_zeros(x.shape, dtype=wide_dtype(x.dtype)) for i, x in enumerate(tables) if needs[i]}
    chosen = chosen.reshape(-1, C)
    grad = grad.reshape(-1, C, 1)

    width = max(1, min(C, numbers_at_once(query) // D))
    height = max(1, numbers_at_once(query) // (width * D))
    for top in range(0, len(chosen), height):
        for left in range(0, C, width):
            down = slice(top, top + height)
            block = chosen[down, left : left + width]
            is_pair = (block >= 0).unsqueeze(-1)
            rows = [queries[down, None], *(x if x is None else x[down] + block.clamp(min=0) for x in firsts[1:])]
            vectors = [x if x is None else _rows_of(x, index) for x, index in zip(tables, rows, strict=True)]
            found = terms(*vectors, grad[down, left : left + width])
            for i, total in totals.items():
                term = kept_or_zero(found[i], is_pair)
                _add_rows(total, rows[i].flatten(), term.sum(1) if i == 0 else term.flatten(0, 1))
    return [total.view(inputs[i].shape).to(inputs[i].dtype) for i, total in totals.items()]


def _first_rows(x: Tensor) -> Tensor:
    """Where each element of the batch starts in the flattened `x`, (..., 1, 1)."""
    return x.shape[-2] * torch.arange(math.prod(x.shape[:-2]), device=x.device).view(*x.shape[:-2], 1, 1)


def _rows_of(table: Tensor, index: Tensor) -> Tensor:
    return widened(table.index_select(0, index.flatten())).view(*index.shape, -1)


def _add_rows(total: Tensor, rows: Tensor, terms: Tensor) -> None:
    """`index_add_`. Terms that outnumber the rows are summed apart first, since one long sum would lose digits."""
    if len(rows) <= len(total):
        total.index_add_(0, rows, terms)
    else:
        total.add_(sums_by_group(terms, rows, len(total)))
