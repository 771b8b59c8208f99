"""Seeded N-way K-shot episodes, with label noise, descriptions, and queries of no class."""

import itertools
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.arguments import argument, check_at_least
from fastproto.data.limits import check_classes
from fastproto.devices import upload

NO_CLASS = -100  # the label of a query that is none of the above, which PyTorch's cross-entropy passes over
_HIGHEST_NA_RATE = 0.9


class Episodes(NamedTuple):
    """E episodes, as row numbers of the data."""

    support: Tensor  # (E, N, K)
    query: Tensor  # (E, Q), class by class, and then those of no class
    labels: Tensor  # (E, Q), each query's class within its episode, or NO_CLASS


class _Block(NamedTuple):
    """Consecutive episodes that are drawn together, from a generator of their own."""

    number: int
    support: np.ndarray  # (episodes, N, K)
    query: np.ndarray  # (episodes, Q)
    classes: np.ndarray  # (episodes, N)


class EpisodeSampler:
    """An endless series of episodes.

    Episode i depends on the data, the setting and the seed, and not on how the series is cut into batches. The noise
    changes shots and nothing else.

    It is also a `batch_sampler` for a `DataLoader`. Each batch is then one episode, which `split` takes apart, and each
    pass over the loader goes on from `next_episode`.

    Args:
        labels: each row's class.
        way: classes an episode, or "all".
        shot: support rows a class.
        queries: query rows a class; none of them is in the support.
        noise: the chance that a shot is replaced by a row of a class outside the episode.
        drop_small_classes: leave out classes with fewer than shot + queries rows, instead of refusing them.
        shots_only: draw no queries.
        episodes: how many one pass of a `DataLoader` has; by default it never ends.
        described: the data has one more row for each of `classes`, after the labelled ones. It is that class's last
            shot in every episode, so `shot` may be 0.
        na_rate: the share of an episode's queries that are added from classes outside it, rounded to whole queries.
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
        episodes: int | None = None,
        described: bool = False,
        na_rate: float = 0.0,
    ) -> None:
        if shot == 0 and not described:
            raise ValueError(
                f"{argument('shot')} must be a whole number from 1, or 0 with {argument('descriptions')}; got 0"
            )
        check_at_least(0 if described else 1, shot=shot)
        check_at_least(1, way=1 if way == "all" else way, queries=queries)
        check_at_least(1, episodes=1 if episodes is None else episodes)
        check_at_least(0, seed=seed)
        if not 0 <= noise <= 1:
            raise ValueError(f"{argument('noise')} must be from 0 to 1, got {noise}")
        if not 0 <= na_rate <= _HIGHEST_NA_RATE:
            raise ValueError(
                f"{argument('na_rate')} must be a share of the queries, from 0 to {_HIGHEST_NA_RATE}; got {na_rate}"
            )
        self.shot = shot
        self.described = described
        self.na_rate = na_rate
        self.queries = 0 if shots_only else queries
        self.noise = noise
        self.seed = seed
        self.episodes = episodes
        self.next_episode = 0
        rows_of_class: dict[Any, list[int]] = {}
        for row, label in enumerate(labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels):
            # Tensors hash by their identity, so each would be a class of its own.
            rows_of_class.setdefault(label.item() if type(label) is Tensor else label, []).append(row)
        check_classes(len(rows_of_class))
        self.classes = self._large_enough(rows_of_class, drop_small_classes)
        self.way = self._checked_way(max(1, len(self.classes)) if way == "all" else way)
        self.na_queries = max(1, round(self.way * self.queries * na_rate / (1 - na_rate))) if na_rate else 0
        self._first_description = sum(map(len, rows_of_class.values()))
        self._rows = np.concatenate([rows_of_class[label] for label in self.classes])
        self._sizes = np.array([len(rows_of_class[label]) for label in self.classes])
        self._starts = self._sizes.cumsum() - self._sizes
        self._block_size = max(1, min(256, (1 << 20) // (len(self.classes) + self.way * (shot + self.queries))))
        self._last_block: _Block | None = None

    @property
    def support_size(self) -> int:
        """K, the rows of a class in the support."""
        return self.shot + self.described

    @property
    def query_count(self) -> int:
        """Q, the queries of an episode."""
        return self.way * self.queries + self.na_queries

    def _large_enough(self, rows_of_class: dict[Any, list[int]], drop_small_classes: bool) -> list[Any]:
        needed = self.shot + self.queries
        small = [label for label, rows in rows_of_class.items() if len(rows) < needed]
        if small and not drop_small_classes:
            raise ValueError(
                f"class {small[0]!r} has {len(rows_of_class[small[0]])} rows, and {self.shot} shots with "
                f"{self.queries} queries need {needed}; {argument('drop_small_classes', True)} leaves out such classes"
            )
        if small:
            text = f"left out {len(small)} of {len(rows_of_class)} classes, with fewer than {needed} rows"
            warnings.warn(text, stacklevel=3)
        return sorted((label for label, rows in rows_of_class.items() if len(rows) >= needed), key=str)

    def _checked_way(self, way: int) -> int:
        if way > len(self.classes):
            raise ValueError(f"{way}-way episodes need {way} classes, and the data has {len(self.classes)}")
        if (self.noise > 0 or self.na_rate > 0) and way == len(self.classes):
            outsider = "noise" if self.noise > 0 else "none of the above"
            raise ValueError(
                f"{outsider} comes from classes outside the episode, so {way}-way needs at least {way + 1} "
                f"classes, and the data has {len(self.classes)}"
            )
        return way

    def sample(self, count: int, start: int = 0) -> Episodes:
        """Episodes `start` to `start + count - 1` of the series."""
        return self.sample_with_classes(count, start)[0]

    def sample_with_classes(self, count: int, start: int = 0) -> tuple[Episodes, Tensor]:
        """Also gives each episode's classes (E, N), as positions in `classes`."""
        check_at_least(1, count=count)
        check_at_least(0, start=start)
        size = self._block_size
        parts = []
        for number in range(start // size, (start + count - 1) // size + 1):
            block = self._block(number)
            wanted = slice(max(start - number * size, 0), start + count - number * size)
            parts.append((block.support[wanted], block.query[wanted], block.classes[wanted]))
        support, query, classes = (torch.from_numpy(np.concatenate(field)) for field in zip(*parts, strict=True))
        return Episodes(support, query, self._labels().expand(count, -1)), classes

    def _labels(self) -> Tensor:
        known = torch.arange(self.way).repeat_interleave(self.queries)
        return torch.cat([known, torch.full((self.na_queries,), NO_CLASS)])

    def __iter__(self) -> Iterator[list[int]]:
        """Each episode's row numbers: the shots class by class, and then the queries."""
        for _ in itertools.count() if self.episodes is None else range(self.episodes):
            support, query, _labels = self.sample(1, self.next_episode)
            self.next_episode += 1
            yield support.flatten().tolist() + query.flatten().tolist()

    def __len__(self) -> int:
        if self.episodes is None:
            raise TypeError("an endless EpisodeSampler has no length; give it a number of episodes")
        return self.episodes

    def __bool__(self) -> bool:
        return True

    def split(self, batch: Tensor) -> Episodes:
        """A loader's batch, or features made of it → the support (N, K, ...), the queries (Q, ...) and their labels."""
        shots = self.way * self.support_size
        rows = shots + self.query_count
        if not isinstance(batch, Tensor) or batch.shape[:1] != (rows,):
            got = f"shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else f"a {type(batch).__name__}"
            raise ValueError(f"batch must be a tensor with the {rows} rows of one episode, got {got}")
        support = batch[:shots].unflatten(0, (self.way, self.support_size))
        return Episodes(support, batch[shots:], upload(self._labels(), batch.device))

    def _block(self, number: int) -> _Block:
        if self._last_block is not None and self._last_block.number == number:
            return self._last_block
        rng = np.random.default_rng([self.seed, number])
        shuffled = rng.permuted(np.tile(np.arange(len(self.classes)), (self._block_size, 1)), axis=1)
        classes = shuffled[:, : self.way]
        places = self._starts[classes, None] + _distinct(rng, self._sizes[classes], self.shot + self.queries)
        if self.noise > 0:
            shape = (self._block_size, self.way, self.shot)
            replacements = self._places_outside(rng, shuffled, self.way * self.shot).reshape(shape)
            np.copyto(places[..., : self.shot], replacements, where=rng.random(shape) < self.noise)
        rows = self._rows[places]
        support = rows[..., : self.shot]
        query = rows[..., self.shot :].reshape(self._block_size, self.way * self.queries)
        if self.described:
            support = np.concatenate([support, self._first_description + classes[..., None]], -1)
        if self.na_queries:
            own_rng = np.random.default_rng([self.seed, number, 1])  # so that the noise changes nothing but shots
            outsiders = self._rows[self._places_outside(own_rng, shuffled, self.na_queries)]
            query = np.concatenate([query, outsiders], -1)
        self._last_block = _Block(number, support, query, classes)
        return self._last_block

    def _places_outside(self, rng: np.random.Generator, shuffled: np.ndarray, count: int) -> np.ndarray:
        """For each episode, `count` places in `_rows` of other classes. Its own lead its row of `shuffled`."""
        columns = rng.integers(self.way, len(self.classes), (len(shuffled), count))
        outside = np.take_along_axis(shuffled, columns, 1)
        return self._starts[outside] + rng.integers(self._sizes[outside])


def _distinct(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """`count` different numbers below each size, in random order: Floyd's algorithm, on all sizes at once."""
    drawn = np.empty((count, *sizes.shape), dtype=np.int64)
    for i in range(count):
        top = sizes - count + i
        candidate = rng.integers(top + 1)
        drawn[i] = np.where((drawn[:i] == candidate).any(0), top, candidate)
    return rng.permuted(np.moveaxis(drawn, 0, -1), axis=-1)
