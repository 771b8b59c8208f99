"""Seeded N-way K-shot episodes, with label noise."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.data.limits import check_classes
from fastproto.episodes.options import at_least


class Episodes(NamedTuple):
    """E episodes, as row numbers of the data."""

    support: Tensor  # (E, N, K)
    query: Tensor  # (E, N · queries), class by class
    labels: Tensor  # (E, N · queries), each query's class within its episode


class EpisodeSampler:
    """An endless series of episodes. Episode i depends on the data, the setting and the seed, and not on how the
    series is cut into batches. The noise changes shots and nothing else.

    Args:
        labels: each row's class.
        way: classes an episode, or "all".
        shot: support rows a class.
        queries: query rows a class; none of them is in the support.
        noise: the chance that a shot is replaced by a row of a class outside the episode.
        drop_small_classes: leave out classes with fewer than shot + queries rows, instead of refusing them.
        shots_only: draw no queries.
    """

    def __init__(
        self,
        labels: Sequence[Hashable] | Tensor | np.ndarray,
        way: int | Literal["all"] = 5,
        shot: int = 5,
        queries: int = 5,
        noise: float = 0.0,
        seed: int = 0,
        drop_small_classes: bool = False,
        *,
        shots_only: bool = False,
    ) -> None:
        at_least(1, way=1 if way == "all" else way, shot=shot, queries=queries)
        at_least(0, seed=seed)
        if not 0 <= noise <= 1:
            raise ValueError(f"noise must be from 0 to 1, got {noise}")
        self.shot, self.queries, self.noise, self.seed = shot, 0 if shots_only else queries, noise, seed
        rows: dict[Any, list[int]] = {}
        for row, label in enumerate(labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels):
            rows.setdefault(label, []).append(row)
        check_classes(len(rows))
        self.classes = self._usable({label: len(members) for label, members in rows.items()}, drop_small_classes)
        self.way = self._checked_way(len(self.classes) or 1 if way == "all" else way)
        self._rows = np.concatenate([rows[label] for label in self.classes])
        self._sizes = np.array([len(rows[label]) for label in self.classes])
        self._starts = self._sizes.cumsum() - self._sizes
        # Episodes are drawn in blocks, each from a generator of its own.
        self._block_size = max(1, min(256, (1 << 20) // (len(self.classes) + self.way * (shot + self.queries))))
        self._last_block: tuple[int, np.ndarray, np.ndarray] = -1, np.empty(0), np.empty(0)

    def _usable(self, sizes: dict[Any, int], drop_small_classes: bool) -> list[Any]:
        needed = self.shot + self.queries
        small = [label for label, size in sizes.items() if size < needed]
        if small and not drop_small_classes:
            raise ValueError(
                f"class {small[0]!r} has {sizes[small[0]]} rows, and {self.shot} shots with {self.queries} queries "
                f"need {needed}; --drop-small-classes (drop_small_classes=True) leaves out such classes"
            )
        if small:
            warnings.warn(f"left out {len(small)} of {len(sizes)} classes, with fewer than {needed} rows", stacklevel=3)
        return sorted((label for label, size in sizes.items() if size >= needed), key=str)

    def _checked_way(self, way: int) -> int:
        if way > len(self.classes):
            raise ValueError(f"{way}-way episodes need {way} classes, and the data has {len(self.classes)}")
        if self.noise > 0 and way == len(self.classes):
            raise ValueError(
                f"noise comes from classes outside the episode, so {way}-way needs at least {way + 1} "
                f"classes, and the data has {len(self.classes)}"
            )
        return way

    def sample(self, count: int, start: int = 0) -> Episodes:
        """Episodes `start` to `start + count - 1` of the series."""
        return self.sample_with_classes(count, start)[0]

    def sample_with_classes(self, count: int, start: int = 0) -> tuple[Episodes, Tensor]:
        """Also gives each episode's classes (B, N), as places in `classes`."""
        at_least(1, count=count)
        at_least(0, start=start)
        size = self._block_size
        blocks = range(start // size, (start + count - 1) // size + 1)
        parts = [[x[max(start - b * size, 0) : start + count - b * size] for x in self._block(b)] for b in blocks]
        rows, classes = (torch.from_numpy(np.concatenate(x)) for x in zip(*parts, strict=True))
        labels = torch.arange(self.way).repeat_interleave(self.queries).expand(count, -1)
        return Episodes(rows[..., : self.shot], rows[..., self.shot :].flatten(1), labels), classes

    def _block(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Row numbers (block size, N, shot + queries), and classes (block size, N)."""
        cached, rows, chosen = self._last_block
        if cached == number:
            return rows, chosen
        rng = np.random.default_rng([self.seed, number])
        shuffled = rng.permuted(np.tile(np.arange(len(self.classes)), (self._block_size, 1)), axis=1)
        chosen = shuffled[:, : self.way]
        places = self._starts[chosen, None] + _distinct(rng, self._sizes[chosen], self.shot + self.queries)
        if self.noise > 0:
            shape = (self._block_size, self.way, self.shot)
            outside = np.take_along_axis(shuffled[:, None], rng.integers(self.way, len(self.classes), shape), 2)
            strangers = self._starts[outside] + rng.integers(self._sizes[outside])
            np.copyto(places[..., : self.shot], strangers, where=rng.random(shape) < self.noise)
        rows = self._rows[places]
        self._last_block = number, rows, chosen
        return rows, chosen


def _distinct(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """`count` different numbers below each size, in random order: Floyd's algorithm, on all sizes at once."""
    drawn = np.empty((count, *sizes.shape), dtype=np.int64)
    for i in range(count):
        top = sizes - count + i
        candidate = rng.integers(top + 1)
        drawn[i] = np.where((drawn[:i] == candidate).any(0), top, candidate)
    return rng.permuted(np.moveaxis(drawn, 0, -1), axis=-1)
