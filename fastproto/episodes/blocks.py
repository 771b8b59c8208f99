"""Draws a series of episodes, a block of them at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastproto.episodes.draws import dirichlet_counts, distinct_numbers, subsets
from fastproto.episodes.forms import NO_CLASS

# Each of these draws has a generator of its own, so that one setting leaves what the others draw as it is.
_OUTSIDERS, _WAYS, _SHOTS, _SHARES, _UNEVEN_QUERIES, _ORDER = range(1, 7)


class Protocol(NamedTuple):
    """How episodes are drawn. `EpisodeSampler` explains the fields."""

    ways: range
    shots: range
    queries: int
    noise: float
    seed: int
    described: bool
    na_rate: float
    dirichlet: float | None

    def outsiders_at(self, way: int) -> int:
        """The queries of no class, in an episode of so many classes."""
        return max(1, round(way * self.queries * self.na_rate / (1 - self.na_rate))) if self.na_rate else 0

    def support_mask(self, shots: np.ndarray) -> np.ndarray:
        """The places of a block's support (..., K) that classes of so many shots (...) use."""
        places = np.arange(self.shots[-1] + self.described)
        return (places < shots[..., None]) | (places == self.shots[-1])

    def query_mask(self, way: int) -> np.ndarray:
        """The places of a block's queries (Q) that an episode of so many classes uses."""
        known = np.arange(self.ways[-1] * self.queries) < way * self.queries
        return np.concatenate([known, np.arange(self.outsiders_at(self.ways[-1])) < self.outsiders_at(way)])


class Block(NamedTuple):
    """E consecutive episodes, each drawn at the protocol's largest sizes."""

    support: np.ndarray  # (E, N, K)
    query: np.ndarray  # (E, Q)
    labels: np.ndarray  # (E, Q)
    classes: np.ndarray  # (E, N)
    ways: np.ndarray  # (E), how many of the classes count
    shots: np.ndarray  # (E, N), how many of each one's shots count


class Blocks:
    """A block depends on nothing but the seed and its number. Class c has `rows[starts[c] : starts[c] + sizes[c]]`."""

    def __init__(self, protocol: Protocol, rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> None:
        self.protocol = protocol
        self.rows = rows
        self.starts = starts
        self.sizes = sizes
        self.way = protocol.ways[-1]
        self.shot = protocol.shots[-1]
        self.length = max(1, min(256, (1 << 20) // (len(sizes) + self.way * (self.shot + protocol.queries))))
        outsiders = np.full(protocol.outsiders_at(self.way), NO_CLASS)
        self.even_labels = np.concatenate([np.arange(self.way).repeat(protocol.queries), outsiders])
        self._last_block: tuple[int, Block] | None = None
        self._last_orders: tuple[int, np.ndarray] | None = None

    def episodes(self, count: int, start: int) -> Block:
        parts = []
        for number, part in self._parts(count, start):
            if self._last_block is None or self._last_block[0] != number:
                self._last_block = number, self._block(number)
            parts.append([field[part] for field in self._last_block[1]])
        return Block._make(np.concatenate(field) for field in zip(*parts, strict=True))

    def orders(self, count: int, start: int) -> np.ndarray:
        """The places of each episode's queries, in a random order."""
        parts = []
        for number, part in self._parts(count, start):
            if self._last_orders is None or self._last_orders[0] != number:
                places = np.tile(np.arange(len(self.even_labels)), (self.length, 1))
                self._last_orders = number, self._rng(number, _ORDER).permuted(places, axis=1)
            parts.append(self._last_orders[1][part])
        return np.concatenate(parts)

    def count_capped(self, count: int) -> int:
        """How many of the first episodes have a class with too few rows for its share of the queries."""
        capped = 0
        for number, part in self._parts(count, 0):
            classes = self._shuffled_classes(self._rng(number))[:, : self.way]
            _, is_capped = self._query_counts(number, classes, self._ways(number))
            capped += int(is_capped[part].sum())
        return capped

    def _parts(self, count: int, start: int) -> Iterator[tuple[int, slice]]:
        """The number of each block that holds some of these episodes, and which of its own they are."""
        for number in range(start // self.length, (start + count - 1) // self.length + 1):
            first = start - number * self.length
            yield number, slice(max(first, 0), first + count)

    def _rng(self, number: int, *draw: int) -> np.random.Generator:
        return np.random.default_rng([self.protocol.seed, number, *draw])

    def _block(self, number: int) -> Block:
        protocol = self.protocol
        rng = self._rng(number)
        shuffled = self._shuffled_classes(rng)
        classes = shuffled[:, : self.way]
        ways = self._ways(number)
        drawn = distinct_numbers(rng, self.sizes[classes], self.shot + protocol.queries)
        rows = self.rows[self.starts[classes, None] + drawn]
        support = rows[..., : self.shot]
        if protocol.noise > 0:
            replacements = self._rows_outside(rng, shuffled, ways, self.way * self.shot).reshape(support.shape)
            np.copyto(support, replacements, where=rng.random(support.shape) < protocol.noise)
        if protocol.described:
            support = np.concatenate([support, len(self.rows) + classes[..., None]], -1)
        query = rows[..., self.shot :].reshape(self.length, self.way * protocol.queries)
        if protocol.na_rate:
            count = protocol.outsiders_at(self.way)
            query = np.hstack([query, self._rows_outside(self._rng(number, _OUTSIDERS), shuffled, ways, count)])
        labels = np.broadcast_to(self.even_labels, query.shape)
        if protocol.dirichlet is not None:
            labels = labels.copy()
            has_class = np.arange(query.shape[1]) < ways[:, None] * protocol.queries
            query[has_class], labels[has_class] = self._uneven_queries(number, classes, ways, drawn[..., : self.shot])
        return Block(support, query, labels, classes, ways, self._sizes_from(protocol.shots, number, _SHOTS, self.way))

    def _shuffled_classes(self, rng: np.random.Generator) -> np.ndarray:
        """All classes, for each episode of a block. Its own come first."""
        return rng.permuted(np.tile(np.arange(len(self.sizes)), (self.length, 1)), axis=1)

    def _ways(self, number: int) -> np.ndarray:
        return self._sizes_from(self.protocol.ways, number, _WAYS, 1)[:, 0]

    def _sizes_from(self, sizes: range, number: int, draw: int, count: int) -> np.ndarray:
        """`count` of them for each episode of a block."""
        shape = (self.length, count)
        return np.full(shape, sizes[0]) if len(sizes) == 1 else self._rng(number, draw).choice(sizes, shape)

    def _query_counts(self, number: int, classes: np.ndarray, ways: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        protocol = self.protocol
        assert protocol.dirichlet is not None
        room = (self.sizes[classes] - self.shot) * (np.arange(self.way) < ways[:, None])
        return dirichlet_counts(self._rng(number, _SHARES), protocol.dirichlet, ways * protocol.queries, room)

    def _uneven_queries(
        self, number: int, classes: np.ndarray, ways: np.ndarray, shots: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the labels of all of a block's queries. `shots` (E, N, K) are places within their classes."""
        counts = self._query_counts(number, classes, ways)[0].ravel()
        classes = classes.ravel()
        places = subsets(self._rng(number, _UNEVEN_QUERIES), self.sizes[classes] - self.shot, counts)
        for shot in np.sort(shots).reshape(len(classes), self.shot).T:  # steps over the shots
            places += places >= shot.repeat(counts)
        labels = np.arange(len(classes)) % self.way
        return self.rows[self.starts[classes].repeat(counts) + places], labels.repeat(counts)

    def _rows_outside(self, rng: np.random.Generator, shuffled: np.ndarray, ways: np.ndarray, count: int) -> np.ndarray:
        """For each episode, `count` rows of other classes."""
        columns = rng.integers(ways[:, None], len(self.sizes), (len(shuffled), count))
        outside = np.take_along_axis(shuffled, columns, 1)
        return self.rows[self.starts[outside] + rng.integers(self.sizes[outside])]
