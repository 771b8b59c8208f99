"""The forms in which a sampler gives episodes."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

NO_CLASS = -100  # the label of a query that is none of the above, which PyTorch's cross-entropy passes over


class Episodes(NamedTuple):
    """E episodes, as row numbers of the data."""

    support: Tensor  # (E, N, K)
    query: Tensor  # (E, Q), class by class, and then those of no class
    labels: Tensor  # (E, Q), each query's class within its episode, or NO_CLASS


class PaddedEpisodes(NamedTuple):
    """`Episodes` whose sizes were drawn from a range, padded to the largest with the episode's first row."""

    support: Tensor
    query: Tensor
    labels: Tensor  # NO_CLASS for padding
    support_mask: Tensor  # (E, N, K), false for padding; a class that is padding has no shot
    query_mask: Tensor  # (E, Q), false for padding


class EpisodeBatch(NamedTuple):
    """B episodes with the same number of classes, as row numbers of the data. No class and no query is padding."""

    numbers: Tensor  # (B), their places in the sampler's series
    support: Tensor  # (B, N, K)
    query: Tensor  # (B, Q)
    labels: Tensor  # (B, Q), each query's class within its episode, or NO_CLASS
    classes: Tensor  # (B, N), positions in the sampler's classes
    support_mask: Tensor | None  # (B, N, K), if the shots were drawn from a range

    def select(self, episodes: Tensor | slice) -> "EpisodeBatch":
        return EpisodeBatch._make([x if x is None else x[episodes] for x in self])

    def split(self, size: int) -> Iterator["EpisodeBatch"]:
        return (self.select(slice(start, start + size)) for start in range(0, len(self.numbers), size))
