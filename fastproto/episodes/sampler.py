"""Seeded N-way K-shot episodes, with label noise, descriptions, queries of no class, and sizes that vary."""

import itertools
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fastproto.arguments import argument, check_at_least
from fastproto.devices import upload
from fastproto.episodes.blocks import Block, Blocks, Protocol
from fastproto.episodes.forms import NO_CLASS, EpisodeBatch, Episodes, PaddedEpisodes
from fastproto.episodes.grouping import Grouping, grouped
from fastproto.settings.sizes import sizes_of, spelled

_HIGHEST_NA_RATE = 0.9


class EpisodeSampler:
    """An endless series of episodes.

    Episode i depends on the data, the setting and the seed, and not on how the series is cut into batches. The noise
    changes shots and nothing else, and `dirichlet` changes queries and nothing else.

    It is also a `batch_sampler` for a `DataLoader`. Each batch is then one episode, which `split` takes apart, and each
    pass over the loader goes on from `next_episode`.

    Args:
        labels: each row's class.
        way: classes an episode, or "all", or a range to draw that number from for each episode.
        shot: support rows a class, or a range to draw that number from for each class of each episode.
        queries: query rows a class; none of them is in the support.
        noise: the chance that a shot is replaced by a row of a class outside the episode.
        drop_small_classes: leave out classes with fewer than shot + queries rows, instead of refusing them.
        shots_only: draw no queries.
        episodes: how many one pass of a `DataLoader` has; by default it never ends.
        described: the data has one more row for each of `classes`, after the labelled ones. It is that class's last
            shot in every episode, so `shot` may be 0. The other shots and the queries are the same as without it.
        na_rate: the share of an episode's queries that are added from classes outside it, rounded to whole queries.
        dirichlet: draw the classes' shares of an episode's way × queries from the symmetric Dirichlet distribution of
            this concentration (Veilleux et al., 2021). What a class has too few rows for goes to the others.
            A class may get no query.
    """

    def __init__(
        self,
        labels: Sequence[Hashable] | Tensor | np.ndarray,
        way: int | range | Literal["all"] = 5,
        shot: int | range = 5,
        queries: int = 5,
        noise: float = 0.0,
        seed: int = 0,
        drop_small_classes: bool = False,
        *,
        shots_only: bool = False,
        episodes: int | None = None,
        described: bool = False,
        na_rate: float = 0.0,
        dirichlet: float | None = None,
    ) -> None:
        if shot == 0 and not described:
            raise ValueError(
                f"{argument('shot')} must be a whole number from 1, or 0 with {argument('descriptions')}; got 0"
            )
        self.shots = sizes_of("shot", shot, 0 if described else 1)
        self.ways = sizes_of("way", 1 if way == "all" else way, 1)
        check_at_least(1, queries=queries, episodes=1 if episodes is None else episodes)
        check_at_least(0, seed=seed)
        _check_rates(noise, na_rate, dirichlet)
        self.shot = self.shots[-1]  # the largest, as `way` is
        self.described = described
        self.na_rate = na_rate
        self.queries = 0 if shots_only else queries
        self.dirichlet = None if shots_only or dirichlet is None else float(dirichlet)
        self.noise = noise
        self.seed = seed
        self.episodes = episodes
        self.next_episode = 0
        grouping = grouped(labels)
        kept = self._large_enough(grouping, drop_small_classes)
        self.classes = [grouping.labels[number] for number in kept]
        if way == "all":
            self.ways = sizes_of("way", max(1, len(self.classes)), 1)
        self.way = self.ways[-1]
        self._check_enough_data(grouping.sizes[kept])
        self._protocol = Protocol(self.ways, self.shots, self.queries, noise, seed, described, na_rate, self.dirichlet)
        self._blocks = Blocks(self._protocol, grouping.rows, grouping.starts[kept], grouping.sizes[kept])
        self.na_queries = self._protocol.outsiders_at(self.way)

    @property
    def support_size(self) -> int:
        """K, the rows of a class in the support, at most."""
        return self.shot + self.described

    @property
    def query_count(self) -> int:
        """Q, the queries of an episode, at most."""
        return self.query_count_at(self.way)

    def query_count_at(self, way: int) -> int:
        return way * self.queries + self._protocol.outsiders_at(way)

    @property
    def has_ranges(self) -> bool:
        return len(self.ways) > 1 or len(self.shots) > 1

    @property
    def setting(self) -> dict[str, Any]:
        """As a report gives it, in which a range is a text such as "5..50"."""
        others = {name: getattr(self, name) for name in ("queries", "noise", "seed", "dirichlet")}
        return {"way": spelled(self.ways), "shot": spelled(self.shots), **others}

    def _large_enough(self, grouping: Grouping, drop_small_classes: bool) -> list[int]:
        """Their numbers in the grouping, in the order of their names."""
        needed = self.shot + self.queries
        small = np.flatnonzero(grouping.sizes < needed)
        if len(small) and not drop_small_classes:
            raise ValueError(
                f"class {grouping.labels[small[0]]!r} has {grouping.sizes[small[0]]} rows, and {self.shot} shots with "
                f"{self.queries} queries need {needed}; {argument('drop_small_classes', True)} leaves out such classes"
            )
        if len(small):
            text = f"left out {len(small)} of {len(grouping.labels)} classes, with fewer than {needed} rows"
            warnings.warn(text, stacklevel=3)
        large = np.flatnonzero(grouping.sizes >= needed).tolist()
        return sorted(large, key=lambda number: str(grouping.labels[number]))

    def _check_enough_data(self, sizes: np.ndarray) -> None:
        way = self.way
        if way > len(self.classes):
            raise ValueError(f"{way}-way episodes need {way} classes, and the data has {len(self.classes)}")
        if (self.noise > 0 or self.na_rate > 0) and way == len(self.classes):
            outsider = "noise" if self.noise > 0 else "none of the above"
            raise ValueError(
                f"{outsider} comes from classes outside the episode, so {way}-way needs at least {way + 1} "
                f"classes, and the data has {len(self.classes)}"
            )
        if self.dirichlet is not None and sizes.max() == self.shot + self.queries:
            raise ValueError(
                f"{argument('dirichlet')} gives some classes more than {self.queries} queries, and none has a row to "
                f"spare; lower {argument('queries')} or {argument('shot')}"
            )

    def sample(self, count: int, start: int = 0) -> Any:
        """Episodes `start` to `start + count - 1` of the series, as `Episodes`, or with a range as `PaddedEpisodes`."""
        return self.sample_with_classes(count, start)[0]

    def sample_with_classes(self, count: int, start: int = 0) -> tuple[Any, Tensor]:
        """Also gives each episode's classes (E, N), as positions in `classes`; −1 for padding."""
        block = self._drawn(count, start)
        support, query, labels, classes = map(torch.from_numpy, block[:4])
        if not self.has_ranges:
            return Episodes(support, query, labels), classes
        has_class = torch.from_numpy(np.arange(self.way) < block.ways[:, None])
        support_mask = torch.from_numpy(self._protocol.support_mask(block.shots)) & has_class.unsqueeze(-1)
        query_mask = torch.from_numpy(np.stack([self._protocol.query_mask(way) for way in block.ways.tolist()]))
        padding = support[:, :1, 0]
        support, query = support.where(support_mask, padding.unsqueeze(-1)), query.where(query_mask, padding)
        episodes = PaddedEpisodes(support, query, labels.where(query_mask, NO_CLASS), support_mask, query_mask)
        return episodes, classes.where(has_class, -1)

    def batches(self, count: int, start: int = 0, *, shuffled: bool = False) -> list[EpisodeBatch]:
        """The episodes of `sample` as a head needs them, with a batch for each number of classes.

        With `shuffled`, the queries of each are in a random order, which also depends on nothing but its number.
        """
        block = self._drawn(count, start)
        numbers = np.arange(start, start + count)
        order = self._blocks.orders(count, start) if shuffled else None
        if len(self.ways) == 1:
            return [self._batch(numbers, block, order)]
        batches = []
        for way in np.unique(block.ways).tolist():
            chosen = block.ways == way
            is_query = self._protocol.query_mask(way)
            columns = np.flatnonzero(is_query)[None]
            if order is not None:
                columns = order[chosen][is_query[order[chosen]]].reshape(chosen.sum(), columns.size)
            batches.append(self._batch(numbers[chosen], Block._make(x[chosen] for x in block), columns))
        return batches

    def _batch(self, numbers: np.ndarray, block: Block, columns: np.ndarray | None) -> EpisodeBatch:
        """Of episodes with one number of classes. `columns` picks their queries."""
        way = block.ways[0]
        query, labels = block.query, block.labels
        if columns is not None:
            query, labels = (np.take_along_axis(x, columns, 1) for x in (query, labels))
        mask = torch.from_numpy(self._protocol.support_mask(block.shots[:, :way])) if len(self.shots) > 1 else None
        fields = numbers, block.support[:, :way], query, labels, block.classes[:, :way]
        return EpisodeBatch._make([*(torch.from_numpy(np.ascontiguousarray(x)) for x in fields), mask])

    def share_capped(self, count: int) -> float:
        """In how many of the first episodes a class has too few rows for its share under `dirichlet`, from 0 to 1."""
        return 0.0 if self.dirichlet is None else self._blocks.count_capped(count) / count

    def __iter__(self) -> Iterator[list[int]]:
        """Each episode's row numbers: the shots class by class, and then the queries."""
        for _ in itertools.count() if self.episodes is None else range(self.episodes):
            (episode,) = self.batches(1, self.next_episode)
            self.next_episode += 1
            shots = episode.support if episode.support_mask is None else episode.support[episode.support_mask]
            yield shots.flatten().tolist() + episode.query.flatten().tolist()

    def __len__(self) -> int:
        if self.episodes is None:
            raise TypeError("an endless EpisodeSampler has no length; give it a number of episodes")
        return self.episodes

    def __bool__(self) -> bool:
        return True

    def split(self, batch: Tensor, episode: int | None = None) -> Any:
        """A loader's batch, or features made of it → the support (N, K, ...), the queries (Q, ...) and their labels.

        With a range or `dirichlet`, it needs the number of the `episode`, as from
        `enumerate(loader, sampler.next_episode)`. With a range, it also gives a `support_mask` and a `query_mask`.
        """
        if episode is None and (self.has_ranges or self.dirichlet is not None):
            raise ValueError(
                "these episodes differ in their sizes, so split needs the number of the episode, as from "
                "enumerate(loader, sampler.next_episode)"
            )
        (drawn,) = self.batches(1, self.next_episode if episode is None else episode)
        mask = torch.ones_like(drawn.support[0], dtype=torch.bool)
        mask = mask if drawn.support_mask is None else drawn.support_mask[0]
        shots = int(mask.sum())
        rows = shots + drawn.labels.numel()
        if not isinstance(batch, Tensor) or batch.shape[:1] != (rows,):
            got = f"shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else f"a {type(batch).__name__}"
            raise ValueError(f"batch must be a tensor with the {rows} rows of one episode, got {got}")
        labels = upload(drawn.labels[0], batch.device)
        if not self.has_ranges:
            return Episodes(batch[:shots].unflatten(0, mask.shape), batch[shots:], labels)
        places = (mask.flatten().cumsum(0) - 1).view_as(mask) * mask
        masks = upload(mask, batch.device), torch.ones_like(labels, dtype=torch.bool)
        return PaddedEpisodes(batch[upload(places, batch.device)], batch[shots:], labels, *masks)

    def _drawn(self, count: int, start: int) -> Block:
        check_at_least(1, count=count)
        check_at_least(0, start=start)
        return self._blocks.episodes(count, start)


def _check_rates(noise: float, na_rate: float, dirichlet: float | None) -> None:
    if not 0 <= noise <= 1:
        raise ValueError(f"{argument('noise')} must be from 0 to 1, got {noise}")
    if not 0 <= na_rate <= _HIGHEST_NA_RATE:
        raise ValueError(
            f"{argument('na_rate')} must be a share of the queries, from 0 to {_HIGHEST_NA_RATE}; got {na_rate}"
        )
    is_number = isinstance(dirichlet, Real) and not isinstance(dirichlet, bool)
    if dirichlet is not None and not (is_number and 0 < dirichlet < math.inf):
        raise ValueError(f"{argument('dirichlet')} must be a positive number, such as 2; got {dirichlet!r}")
