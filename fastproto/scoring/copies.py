"""Finds the examples that must be held out together: those of one identity, and near-copies within a class.

Near-copies lie far closer together than the other examples of their class do, and apart from those. Only distances
count, so the origin and the unit of the vectors do not matter. All tensors are on the CPU.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastproto.data.lazy_rows import LazyRows
from fastproto.models.batches import gather_rows
from fastproto.scoring.class_rows import ClassRows
from fastproto.scoring.identity import UNKNOWN

_PAIRS_IN_SAMPLE = 512
_LARGEST_SHARE = 0.25  # of the usual distance within a class
_CHANCE_OF_A_NEIGHBOUR = 0.01  # that an example has a distinct one within the radius
_MANY_DIMENSIONS = 8
_JITTER = 3e-3  # this and the next are shares of the usual distance between any two rows
_ROUNDING = 1e-4
_GAP = 1.5  # the nearest example that is no copy lies at least this many times as far away
_LARGEST_BLOCK = 512  # of rows that are all compared with each other
_CUTTINGS = 4  # of a larger class into blocks; each may part two near-copies, and all of them rarely do
_NUMBERS_AT_ONCE = 1 << 19
_FEW_FEATURES = 32  # with fewer, distinct rows come closer than products in float32 can tell

Rows = Tensor | LazyRows  # (M, D)


class _Distances(NamedTuple):
    usual: float
    dimensions: float  # in how many directions the differences spread


def _random_pairs(classes: Tensor) -> Tensor:
    """Pairs (2, P) of two rows of one class."""
    generator = torch.Generator().manual_seed(0)
    classes, order = classes.sort(stable=True)
    sizes = classes.bincount()
    places = (sizes[classes] > 1).nonzero().flatten()
    if not len(places):
        return places.new_empty(2, 0)
    places = places[torch.randint(len(places), (min(_PAIRS_IN_SAMPLE, 8 * len(places)),), generator=generator)]
    size, start = sizes[classes[places]], (sizes.cumsum(0) - sizes)[classes[places]]
    steps = 1 + torch.randint(1 << 40, places.shape, generator=generator) % (size - 1)
    return order[torch.stack([places, start + (places - start + steps) % size])]


def _distances_within(vectors: Rows, classes: Tensor) -> _Distances:
    """From random pairs of one class. Many may be copies, so the usual distance is their upper quartile."""
    first, second = _random_pairs(classes)
    if not len(first):
        return _Distances(0.0, 1.0)
    differences = vectors[first].double() - vectors[second].double()
    lengths = differences.norm(dim=1)
    usual = float(lengths.quantile(0.75))
    if not 0 < usual < math.inf:
        return _Distances(0.0, 1.0)
    directions = functional.normalize(differences[lengths >= usual / 2], dim=1, eps=1e-300).float()
    return _Distances(usual, len(directions) ** 2 / float((directions @ directions.T).square().sum()))


def copy_radius(vectors: Rows, classes: Tensor, are_texts: bool = False) -> float:
    """The farthest that two near-copies lie apart.

    Among n rows in d dimensions, about n·rᵈ lie within the share r of the usual distance, so the radius shrinks where
    there are few dimensions. A class may also be nothing but copies. In many dimensions, the radius is therefore at
    least a share of the usual distance between any two rows. That share is far larger for a frozen model's vectors of
    texts, since distinct texts never lie very close.
    """
    if len(vectors) < 2:
        return 0.0
    within = _distances_within(vectors, classes)
    share = (_CHANCE_OF_A_NEIGHBOUR / int(classes.bincount().max())) ** (1 / within.dimensions)
    overall = _distances_within(vectors, torch.zeros_like(classes))
    if are_texts:
        least_share = _LARGEST_SHARE
    elif overall.dimensions >= _MANY_DIMENSIONS:
        least_share = _JITTER
    else:
        least_share = _ROUNDING * (within.dimensions >= _MANY_DIMENSIONS)
    return max(min(share, _LARGEST_SHARE) * within.usual, least_share * overall.usual)


def radius_bound(vectors: Rows, classes: Tensor) -> tuple[float, Tensor]:
    """A quick upper bound on `copy_radius`, and the differences within classes that it comes from."""
    bound = 0.0
    for share, grouping in [(_JITTER, torch.zeros_like(classes)), (_LARGEST_SHARE, classes)]:
        first, second = _random_pairs(grouping)
        differences = gather_rows(vectors, first).sub_(gather_rows(vectors, second))
        if len(first):
            bound = max(bound, share * float(differences.norm(dim=1).quantile(0.75).nan_to_num(math.inf)))
    return bound * (1 + _ROUNDING), differences


def near_copies(vectors: Rows, classes: Tensor, radius: float, among: Tensor | None = None) -> Tensor:
    """Pairs of rows (2, P), which link each row to the first of its near-copies in its class.

    `among` says for each class whether to look in it.
    """
    sizes = classes.bincount()
    generator = torch.Generator().manual_seed(0)
    is_wanted = sizes > 1 if among is None else among
    is_small = is_wanted & (sizes <= _LARGEST_BLOCK)
    rows = is_small[classes].nonzero().flatten()
    pairs = [torch.empty(2, 0, dtype=torch.int64), *_pairs_in_blocks(vectors, rows, classes[rows], radius)]
    by_class = classes.argsort(stable=True)
    ends = sizes.cumsum(0)
    for large in (is_wanted & ~is_small).nonzero().flatten().tolist():
        members = by_class[ends[large] - sizes[large] : ends[large]]
        pairs += _pairs_in_blocks(vectors, *blocks_of_class(vectors, members, generator), radius)
    return torch.cat(pairs, 1)


def blocks_of_class(vectors: Rows, members: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Cuts a large class into blocks, several times over. Gives the rows of all blocks, and each one's block."""
    blocks = [block for _ in range(_CUTTINGS) for block in _cut(vectors, members, generator)]
    return torch.cat(blocks), torch.arange(len(blocks)).repeat_interleave(torch.tensor(list(map(len, blocks))))


def _cut(vectors: Rows, rows: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Halves the rows along random directions, until each part is a block."""
    if len(rows) <= _LARGEST_BLOCK:
        return [rows]
    direction = torch.randn(vectors.shape[1], generator=generator).to(vectors.dtype)
    parts = rows.split(max(1, _NUMBERS_AT_ONCE // len(direction)))
    positions = torch.cat([(gather_rows(vectors, part) - vectors[rows[0]]) @ direction for part in parts])
    return [block for half in rows[positions.argsort()].tensor_split(2) for block in _cut(vectors, half, generator)]


def _pairs_in_blocks(vectors: Rows, rows: Tensor, blocks: Tensor, radius: float) -> Iterator[Tensor]:
    if not len(rows):
        return
    dtype = torch.float64 if vectors.shape[1] < _FEW_FEATURES else torch.float32
    for group in ClassRows(rows, blocks.unique(return_inverse=True)[1]).groups:
        K = group.rows.shape[1]
        size = max(1, _NUMBERS_AT_ONCE // (K * max(K, vectors.shape[1])))
        for members, mask in zip(group.rows.split(size), group.mask.split(size), strict=True):
            shots = gather_rows(vectors, members).to(dtype)
            shots = shots - shots[:, :1]
            products = shots @ shots.mT
            squares = products.diagonal(dim1=1, dim2=2)
            distances = (squares.unsqueeze(1) + squares.unsqueeze(2) - (products + products.mT)).clamp_(min=0)
            distances.masked_fill_(~mask.unsqueeze(1), torch.inf).diagonal(dim1=1, dim2=2).fill_(torch.inf)
            yield _pairs_apart_from_the_rest(distances, members, mask, radius)


def _pairs_apart_from_the_rest(squared: Tensor, members: Tensor, mask: Tensor, radius: float) -> Tensor:
    """`squared` (B, K, K) has the squared distances within each block. Both rows of a pair must see a gap after it."""
    is_close = mask & (squared.amin(2) <= radius**2)
    if not is_close.any():
        return members.new_empty(2, 0)
    ascending = squared[is_close].sort().values
    is_before_gap = (ascending[:, :-1] <= radius**2) & (ascending[:, 1:] >= _GAP**2 * ascending[:, :-1])
    reach = torch.full_like(squared[:, 0], -1)
    reach[is_close] = ascending[:, :-1].masked_fill(~is_before_gap, -1).amax(1)
    has_copy, first = (squared <= torch.minimum(reach.unsqueeze(1), reach.unsqueeze(2))).max(2)
    return torch.stack([members[has_copy], members.gather(1, first)[has_copy]])


def groups_of(digests: np.ndarray, pairs: Tensor) -> Tensor:
    """For each row, the first row to which a chain of equal digests and of `pairs` links it."""
    _, first, places = np.unique(digests, return_index=True, return_inverse=True)
    groups = torch.from_numpy(np.where(digests == UNKNOWN, np.arange(len(digests)), first[places]))
    while not torch.equal(*(ends := groups[pairs])):
        groups = groups.scatter_reduce(0, ends.amax(0), ends.amin(0), "amin")
        while not torch.equal(groups, further := groups[groups]):
            groups = further
    return groups
