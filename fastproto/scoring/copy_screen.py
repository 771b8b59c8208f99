"""Rules out copies among many vectors at a small share of the cost of finding them. Most data has none."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastproto.data.lazy_rows import LazyRows, blocks_of
from fastproto.scoring.class_rows import ClassRows
from fastproto.scoring.copies import blocks_of_class

_FEWEST_COLUMNS = 32
_SHARE_OF_COLUMNS = 0.05
_LARGEST_WHOLE_CLASS = 2048  # a larger one is cut into blocks, as it is in the search itself
_NUMBERS_AT_ONCE = 1 << 18
_ROWS_A_TILE = 128
_ROUNDING = 1e-4  # of a sum of products in float32
_MOST_PAIRS_A_ROW = 8  # with more candidates, the search itself is quicker than a check of each


def widest_columns(differences: Tensor) -> Tensor:
    """The few features in which these pairs of rows differ most."""
    features = differences.shape[1]
    count = min(features, max(_FEWEST_COLUMNS, math.ceil(_SHARE_OF_COLUMNS * features)))
    return differences.abs().sum(0).topk(count).indices.sort().values


def checksums_and_columns(vectors: Tensor | LazyRows, columns: Tensor) -> tuple[np.ndarray, Tensor]:
    """In one pass over float32 vectors: a number that equal rows share, and the chosen columns."""
    sums = torch.empty(len(vectors), dtype=torch.int32)
    sketch = torch.empty(len(vectors), len(columns), dtype=torch.float32)
    start = 0
    for block in blocks_of(vectors):
        rows = slice(start, start + len(block))
        torch.sum(block.view(torch.int32), 1, dtype=torch.int32, out=sums[rows])
        torch.gather(block, 1, columns.expand(len(block), -1), out=sketch[rows])
        start = rows.stop
    return sums.numpy() & 0x7FFFFFFF, sketch  # without the sign, by which −0 differs from 0


def classes_with_close_rows(
    vectors: Tensor | LazyRows, sketch: Tensor, rows: Tensor, classes: Tensor, radius: float
) -> Tensor:
    """For each class, whether two of its `rows` may lie within `radius` of each other.

    `sketch` has some of the vectors' columns. Two rows lie at least as far apart as their sketches do.
    """
    is_suspect = torch.zeros(int(classes.max()) + 1, dtype=torch.bool)
    for members, mask in _blocks(sketch, rows, classes[rows]):
        first, second = _close_pairs(sketch, members, mask, radius)
        if len(first) > _MOST_PAIRS_A_ROW * members.numel():
            is_suspect[classes[first]] = True
        elif len(first):
            size = max(1, _NUMBERS_AT_ONCE // vectors.shape[1])
            for one, other in zip(first.split(size), second.split(size), strict=True):
                is_close = (vectors[one] - vectors[other]).norm(dim=1) <= radius
                is_suspect[classes[one[is_close]]] = True
    return is_suspect


def _blocks(sketch: Tensor, rows: Tensor, classes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches (B, K) of the rows that are compared with each other, and their masks."""
    sizes = classes.bincount()
    is_whole = ((sizes > 1) & (sizes <= _LARGEST_WHOLE_CLASS))[classes]
    yield from _batches(rows[is_whole], classes[is_whole], sketch.shape[1])
    generator = torch.Generator().manual_seed(0)
    for large in (sizes > _LARGEST_WHOLE_CLASS).nonzero().flatten():
        yield from _batches(*blocks_of_class(sketch, rows[classes == large], generator), sketch.shape[1])


def _batches(rows: Tensor, blocks: Tensor, columns: int) -> Iterator[tuple[Tensor, Tensor]]:
    if not len(rows):
        return
    numbers = (blocks.bincount() > 0).cumsum(0)[blocks] - 1
    for group in ClassRows(rows, numbers).groups:
        K = group.rows.shape[1]
        size = max(1, _NUMBERS_AT_ONCE // (K * max(min(K, _ROWS_A_TILE), columns)))
        yield from zip(group.rows.split(size), group.mask.split(size), strict=True)


def _close_pairs(sketch: Tensor, members: Tensor, mask: Tensor, radius: float) -> Tensor:
    """The pairs (2, P) of each block whose sketches may lie within the radius."""
    points = sketch.index_select(0, members.flatten()).unflatten(0, members.shape)
    points -= points.mean(1, keepdim=True)
    # |a − b|² ≤ r² where a·b ≥ h(a) + h(b), with h(x) = |x|²/2 − r²/4. Two more columns put h inside the product.
    halves = (1 - _ROUNDING) / 2 * points.square().sum(2, keepdim=True) - radius * radius / 4
    halves.masked_fill_(~mask.unsqueeze(2), torch.finfo(torch.float32).max / 4)
    minus_ones = torch.full_like(halves, -1)
    left, right = torch.cat([points, halves, minus_ones], 2), torch.cat([points, minus_ones, halves], 2)
    pairs = [members.new_empty(2, 0)]
    for start in range(0, members.shape[1], _ROWS_A_TILE):
        margins = torch.bmm(left[:, start : start + _ROWS_A_TILE], right[:, start:].mT)
        margins.diagonal(dim1=1, dim2=2).fill_(-1)
        if not float(margins.amax()) < 0:  # an overflow gives NaN, which rules nothing out
            block, one, other = (~(margins < 0)).nonzero().T
            found = torch.stack([members[block, start + one], members[block, start + other]])
            pairs.append(found[:, found[0] != found[1]])
    return torch.cat(pairs, 1)
