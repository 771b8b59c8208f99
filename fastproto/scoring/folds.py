"""Leave-one-out on a support set. Classes and row numbers are on the CPU.

`groups` gives each row the first of its copies, which may be itself. A group is held out as a whole. `keys` are the
rows' digests. They take the place of a random order, so that shuffling a file does not change its folds.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.scoring.identity import first_rows

FOLDS = 10


class Fold(NamedTuple):
    kept: Tensor  # row numbers
    held_out: Tensor  # those that are scored; their copies are in neither


def _ranks(classes: Tensor, shuffled: Tensor) -> Tensor:
    """Numbers the rows of each class from 0, in the order in which `shuffled` lists them."""
    sizes = classes.bincount()
    starts = sizes.cumsum(0) - sizes
    by_class = shuffled[classes[shuffled].argsort(stable=True)]
    ranks = torch.empty_like(by_class)
    ranks[by_class] = torch.arange(len(classes)) - starts[classes[by_class]]
    return ranks


def _fold_of_rows(
    classes: Tensor, groups: Tensor, keys: Tensor | None, generator: torch.Generator, wraps_above: int
) -> Tensor:
    """Each group's rank in its class, modulo ten in a class of over `wraps_above`. It is −1 if it must stay a shot."""
    leaders = (groups == torch.arange(len(groups))).nonzero().flatten()
    if keys is None:
        shuffled = torch.randperm(len(leaders), generator=generator)
    else:
        shuffled = keys.scatter_reduce(0, groups, keys[: len(groups)], "amin")[leaders].argsort()
    sizes = classes[leaders].bincount(minlength=len(classes.bincount()))[classes]
    ranks = torch.zeros_like(classes).index_copy(0, leaders, _ranks(classes[leaders], shuffled))
    fold_of_leader = torch.where(sizes > wraps_above, ranks % FOLDS, ranks).masked_fill(sizes == 1, -1)
    fold_of_leader[groups[sizes == 0]] = -1  # a class whose rows are all copies of other classes' rows
    return fold_of_leader[groups]


def covering_folds(classes: Tensor, groups: Tensor) -> list[Fold]:
    """Up to ten folds, which between them score every row once, except those that their class cannot spare."""
    fold_of_row = _fold_of_rows(classes, groups, None, torch.Generator().manual_seed(0), wraps_above=FOLDS)
    splits = [
        Fold((fold_of_row != n).nonzero().flatten(), (fold_of_row == n).nonzero().flatten()) for n in range(FOLDS)
    ]
    return [fold for fold in splits if len(fold.held_out)]


def folds(classes: Tensor, enough: int, groups: Tensor | None = None, keys: Tensor | None = None) -> Iterator[Fold]:
    """Splits the rows, which have these classes, until `enough` have been held out.

    Each fold holds out one group of every class that has two or more, so that the classes stay comparable. A class of
    more than twenty groups gives up a tenth of them. A group is scored once for each class that it is in.
    """
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(len(classes)) if groups is None else groups
    fold_of_row = _fold_of_rows(classes, groups, keys, generator, wraps_above=2 * FOLDS)
    scored = torch.from_numpy(first_rows(groups.numpy() + 1, classes.numpy()))
    for fold in range(FOLDS):
        held_out = scored[fold_of_row[scored] == fold]
        if enough <= 0:
            return
        if keys is not None:
            held_out = held_out[keys[held_out].argsort()]
        if len(held_out):
            kept = (fold_of_row != fold).nonzero().flatten()
            yield Fold(kept, held_out[torch.randperm(len(held_out), generator=generator)[:enough]])
            enough -= len(held_out)
