"""Episodes of a prototypical network, answered from row numbers without gathering the rows. It runs in C++ alone."""

import torch
from torch import Tensor

from fastproto.backends import cpp
from fastproto.ops.core.without_gradient import may_launch
from fastproto.ops.quantised_prototypes import QuantisedPrototypes

_LARGEST_FACT = 1e36  # of a row, such as its squared norm, at which no distance or bound can overflow
_MOST_NUMBERS = 1 << 28  # the copy takes a byte for each
_MOST_CLASSES = 4096  # among more, `nearest_prototypes` makes better use of the cache


def is_worth_indexing(rows: Tensor, rows_asked_for: int, way: int) -> bool:
    """Making the copy costs about as much as gathering every row twice. The portable code multiplies bytes slowly."""
    has_fast_bytes = cpp.level > 0
    return has_fast_bytes and rows_asked_for >= 2 * len(rows) and rows.numel() <= _MOST_NUMBERS and way <= _MOST_CLASSES


def indexed_rows(rows: Tensor) -> QuantisedPrototypes | None:
    """The rows (R, D) with their copy in bytes, or None where `nearest_means` cannot take them."""
    if rows.dim() != 2 or rows.dtype == torch.float64 or not may_launch(rows):
        return None
    indexed = QuantisedPrototypes.of(rows)
    return indexed if indexed.facts.max() < _LARGEST_FACT else None


def nearest_means(
    rows: QuantisedPrototypes, shots: Tensor, queries: Tensor, truth: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Each query's nearest class, and whether its true class is among the k nearest. They are `ProtoHead`'s answers.

    Args:
        shots: row numbers (..., N, K). A negative one is no shot, but every class has some.
        queries: row numbers (..., Q).
        truth: each query's class (..., Q), from 0 to N − 1.
    """
    best, is_among_best = torch.empty(2, *queries.shape, dtype=torch.int64)
    operands = [rows.prototypes, shots, queries, truth, rows.centre, rows.codes, rows.facts, best, is_among_best]
    cpp.launch("nearest_means", operands, k)
    return best, is_among_best.bool()
