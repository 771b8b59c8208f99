"""Which rows each class has. This is kept on the CPU, so that a GPU is never waited for to find out."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_MANY_SHOTS = 64  # from here on, a step for each class costs less than a copy of it for each query


class Group(NamedTuple):
    """Classes of about one size."""

    classes: Tensor  # (N), in ascending order
    rows: Tensor  # (N, K), each shot's row; padding repeats a class's first shot
    mask: Tensor  # (N, K), false for padding


class Part(NamedTuple):
    """Q queries, each with one class of the same group."""

    group: int
    queries: Tensor  # (Q), their numbers
    places: Tensor  # (Q), each one's class within the group; (1) if they share one large class

    def split(self, size: int) -> Iterator["Part"]:
        for start in range(0, len(self.queries), size):
            some = slice(start, start + size)
            yield Part(self.group, self.queries[some], self.places if len(self.places) == 1 else self.places[some])


class ClassRows:
    """Puts classes of about one size in a group, so that padding at most doubles the rows.

    Args:
        classes: the class of each of `rows`, from 0 up; none is empty.
        is_grouped: off, all classes make one group.
    """

    def __init__(self, rows: Tensor, classes: Tensor, is_grouped: bool = True) -> None:
        sizes = classes.bincount()
        size_bands = sizes.double().log2().ceil() if is_grouped else torch.zeros_like(sizes)
        bands, self.group_of_class = size_bands.unique(return_inverse=True)
        rows_by_class = rows[classes.argsort(stable=True)]
        starts = sizes.cumsum(0) - sizes
        self.groups = []
        for number in range(len(bands)):
            members = (self.group_of_class == number).nonzero().flatten()
            slots = torch.arange(int(sizes[members].max()))
            mask = slots < sizes[members, None]
            self.groups.append(Group(members, rows_by_class[starts[members, None] + slots * mask], mask))

    def parts(self, classes: Tensor) -> Iterator[Part]:
        """Sorts queries by their `classes`, of which each has one."""
        for number, group in enumerate(self.groups):
            queries = (self.group_of_class[classes] == number).nonzero().flatten()
            places = torch.searchsorted(group.classes, classes[queries])
            if group.rows.shape[1] >= _MANY_SHOTS:
                yield from (Part(number, queries[places == place], place) for place in places.unique().unsqueeze(1))
            elif len(queries):
                yield Part(number, queries, places)

    def rows_of(self, part: Part) -> Tensor:
        """(Q, K), or (1, K) for a shared class."""
        return self.groups[part.group].rows[part.places]
