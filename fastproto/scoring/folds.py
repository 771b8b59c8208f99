"""Leave-one-out on a support set. Classes and row numbers are on the CPU."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

FOLDS = 10


class Fold(NamedTuple):
    kept: Tensor  # row numbers
    held_out: Tensor


def _random_ranks(classes: Tensor, generator: torch.Generator) -> Tensor:
    """Numbers the rows of each class from 0, in a random order."""
    sizes = classes.bincount()
    starts = sizes.cumsum(0) - sizes
    shuffled = torch.randperm(len(classes), generator=generator)
    by_class = shuffled[classes[shuffled].argsort(stable=True)]
    ranks = torch.empty_like(by_class)
    ranks[by_class] = torch.arange(len(classes)) - starts[classes[by_class]]
    return ranks


def covering_folds(classes: Tensor, is_always_kept: Tensor) -> list[Fold]:
    """Up to ten folds, which between them hold out every other row once."""
    ranks = _random_ranks(classes, torch.Generator().manual_seed(0))
    fold_of_row = (ranks % FOLDS).masked_fill(is_always_kept, -1)
    splits = [
        Fold((fold_of_row != n).nonzero().flatten(), (fold_of_row == n).nonzero().flatten()) for n in range(FOLDS)
    ]
    return [fold for fold in splits if len(fold.held_out)]


def folds(classes: Tensor, enough: int) -> Iterator[Fold]:
    """Splits the rows, which have these classes, until `enough` have been held out.

    Each fold holds out one shot of every class that has two or more, so that the classes stay comparable. A class of
    more than twenty shots gives up a tenth of them.
    """
    generator = torch.Generator().manual_seed(0)
    sizes = classes.bincount()
    rank_in_class = _random_ranks(classes, generator)
    fold_of_row = torch.where(sizes[classes] > 2 * FOLDS, rank_in_class % FOLDS, rank_in_class)
    fold_of_row = fold_of_row.masked_fill(sizes[classes] == 1, -1)
    for fold in range(FOLDS):
        held_out = (fold_of_row == fold).nonzero().flatten()
        if enough <= 0 or len(held_out) == 0:
            return
        kept = (fold_of_row != fold).nonzero().flatten()
        yield Fold(kept, held_out[torch.randperm(len(held_out), generator=generator)[:enough]])
        enough -= len(held_out)
