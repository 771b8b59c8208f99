"""`evaluate` with `model="proto"` beside the batched loop that a researcher would write, and with no `model`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.benchmarks.contest import best_seconds, setting_for
from fastproto.episodes import EpisodeSampler, evaluate

FEATURES = 640
SHOTS = 5
QUERIES = 15
_SPREAD_OF_CLASSES = 0.25  # beside a spread of 1 within a class, so that many queries are near a tie
_BATCH_SIZES = (16, 64)
_MOST_NUMBERS_IN_A_BATCH = 1 << 24


class Work(NamedTuple):
    episodes: int
    way: int
    classes: int
    rows_a_class: int

    def __str__(self) -> str:
        return f"{self.episodes:,} episodes of {self.way:,}-way"


WORKS = [Work(10_000, 5, 20, 600), Work(100, 160, 160, 100), Work(6, 1000, 1000, 30)]


def features_and_labels(work: Work) -> tuple[Tensor, Tensor]:
    """Never negative, as after a ReLU."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(work.classes).repeat_interleave(work.rows_a_class)
    centres = _SPREAD_OF_CLASSES * torch.randn(work.classes, FEATURES, generator=generator)
    return (centres[labels] + torch.randn(len(labels), FEATURES, generator=generator)).relu(), labels


def _gathered_means(features: Tensor, shots: Tensor) -> Tensor:
    return features.index_select(0, shots.flatten()).view(*shots.shape, -1).mean(-2)


def _bagged_means(features: Tensor, shots: Tensor) -> Tensor:
    return functional.embedding_bag(shots.flatten(0, 1), features, mode="sum").view(*shots.shape[:2], -1) / SHOTS


def loop(data: tuple[Tensor, Tensor], work: Work, batch: int, means_of: Callable[[Tensor, Tensor], Tensor]) -> float:
    """The accuracy on the episodes that `evaluate` draws."""
    features, labels = data
    episodes = EpisodeSampler(labels, work.way, SHOTS, QUERIES).sample(work.episodes)
    right = 0
    for shots, queries, truth in zip(*(x.split(batch) for x in episodes), strict=True):
        means = means_of(features, shots)
        query = features.index_select(0, queries.flatten()).view(*queries.shape, -1)
        scores = torch.baddbmm(means.square().sum(-1).unsqueeze(1), query, means.mT, alpha=-2)
        right += int((scores.min(-1).indices == truth).sum())
    return right / episodes.labels.numel()


def _loops(data: tuple[Tensor, Tensor], work: Work) -> dict[str, Callable[[], Any]]:
    """By names that begin with the library of their products."""
    numbers = work.way * (SHOTS + QUERIES) * FEATURES
    sizes = [size for size in _BATCH_SIZES if size * numbers <= _MOST_NUMBERS_IN_A_BATCH] or [1]
    forms = itertools.product(("torch", "onednn"), sizes, (_gathered_means, _bagged_means))
    return {
        f"{library}: {means_of.__name__} in batches of {size}": functools.partial(loop, data, work, size, means_of)
        for library, size, means_of in forms
    }


def rows(visits: int, works: list[Work] = WORKS) -> Iterator[list[str]]:
    """A table, with its header first."""
    yield ["work", "best loop s", "`proto` s", "× loop", "no `model` s", "over `proto`", "chosen head"]
    for work in works:
        data = features_and_labels(work)
        run = functools.partial(
            evaluate, data, way=work.way, shot=SHOTS, queries=QUERIES, episodes=work.episodes, progress=False
        )
        loops = _loops(data, work)
        ours = run(model="proto").accuracy
        for name, call in loops.items():
            with setting_for(name):
                theirs = call()
            if abs(ours - theirs) > 1e-4:  # rounding may turn a near tie
                raise RuntimeError(f"{work}: evaluate gives {ours}, and {name} {theirs}")
        chosen = run().model
        seconds = best_seconds(
            {"proto": functools.partial(run, model="proto"), "chosen": run, **loops}, visits, setting=setting_for
        )
        best_loop = min(seconds[name] for name in loops)
        proto = seconds["proto"]
        yield [
            str(work),
            f"{best_loop:.3f}",
            f"{proto:.3f}",
            f"{best_loop / proto:.1f}×",
            f"{seconds['chosen']:.3f}",
            f"{seconds['chosen'] / proto:.1f}×",
            f"`{chosen}`",
        ]
