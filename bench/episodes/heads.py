"""`evaluate` with each transductive head, beside batched PyTorch, and beside easyfsl if that can be imported.

All have easyfsl's settings. The features have unit length, which for PT-MAP holds after its square root, as in its
paper. Longer ones would give easyfsl many more of Sinkhorn's iterations.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.episodes import heads_batched
from bench.episodes.means import QUERIES, SHOTS, Work, features_and_labels
from fastproto.benchmarks.contest import best_seconds
from fastproto.benchmarks.table import number
from fastproto.episodes import EpisodeSampler, evaluate
from fastproto.models import BDCSPNHead, LaplacianShotHead, PTMAPHead, TIMHead

_WAY = 5
_BATCH_SIZES = (16, 64)
_SHARE_FOR_EASYFSL = 0.05  # of the episodes. It takes one at a time, so its time for each does not depend on that
_RAW: dict[str, Any] = {"normalize": False, "centre": False}


class Method(NamedTuple):
    name: str
    episodes: int
    head: nn.Module
    batched: Callable[[Tensor, int, int], Tensor]
    in_easyfsl: Callable[[Any], nn.Module]  # from the module `easyfsl.methods`


METHODS = [
    Method(
        "`tim`, 50 steps",
        1000,
        TIMHead(steps=50, rate=1e-4, conditional_weight=0.1, **_RAW),
        functools.partial(heads_batched.tim, steps=50),
        lambda methods: methods.TIM(fine_tuning_steps=50),
    ),
    Method(
        "`pt-map`, 30 steps",
        2000,
        PTMAPHead(steps=30, sinkhorn_steps=1000, **_RAW),
        functools.partial(heads_batched.pt_map, steps=30),
        lambda methods: methods.PTMAP(fine_tuning_steps=30),
    ),
    Method("`bd-cspn`", 4000, BDCSPNHead(shift=True, **_RAW), heads_batched.bd_cspn, lambda methods: methods.BDCSPN()),
    Method(
        "`laplacian-shot`, 10 steps",
        4000,
        LaplacianShotHead(steps=10, neighbours=2, weight=0.7, scale=1, shift=True, **_RAW),
        functools.partial(heads_batched.laplacian_shot, steps=10),
        lambda methods: methods.LaplacianShot(inference_steps=10),
    ),
]


def batched_loop(data: tuple[Tensor, Tensor], episodes: int, batch: int, scores_of: Callable[..., Tensor]) -> float:
    """The accuracy on the episodes that `evaluate` draws."""
    features, labels = data
    shots, queries, truths = EpisodeSampler(labels, _WAY, SHOTS, QUERIES).sample(episodes)
    right = 0
    for places, truth in zip(torch.cat([queries, shots.flatten(1)], 1).split(batch), truths.split(batch), strict=True):
        scores = scores_of(features.index_select(0, places.flatten()).view(*places.shape, -1), _WAY, SHOTS)
        right += int((scores.max(1).indices == truth).sum())
    return right / truths.numel()


@torch.no_grad()
def easyfsl_loop(data: tuple[Tensor, Tensor], episodes: int, model: Any) -> float:
    """The same, one episode at a time."""
    features, labels = data
    drawn = EpisodeSampler(labels, _WAY, SHOTS, QUERIES).sample(episodes)
    labels_of_shots = torch.arange(_WAY).repeat_interleave(SHOTS)
    right = 0
    for shots, queries, truth in zip(*drawn, strict=True):
        model.process_support_set(features.index_select(0, shots.flatten()), labels_of_shots)
        right += int((model(features.index_select(0, queries)).argmax(1) == truth).sum())
    return right / drawn.labels.numel()


def _easyfsl_methods() -> Any:
    try:
        from easyfsl import methods  # type: ignore[import-not-found]
    except ImportError:
        return None
    return methods


def _check_agreement(method: Method, name: str, ours: float, theirs: float) -> None:
    if abs(ours - theirs) > 1e-3:  # rounding may turn a near tie, and that moves other queries too
        raise RuntimeError(f"{method.name}: evaluate gives {ours}, and {name} {theirs}")


def rows(visits: int, methods: list[Method] = METHODS) -> Iterator[list[str]]:
    """A table, with its header first. The times are milliseconds for each episode."""
    yield ["head", "episodes", "`evaluate` ms", "batched PyTorch ms", "× PyTorch", "easyfsl ms", "× easyfsl"]
    features, labels = features_and_labels(Work(0, _WAY, classes=20, rows_a_class=600))
    easyfsl = _easyfsl_methods()
    for method in methods:
        data = functional.normalize(features) ** (1 / getattr(method.head, "power", 1)), labels
        count, few = method.episodes, max(1, round(method.episodes * _SHARE_FOR_EASYFSL))
        run = functools.partial(
            evaluate, data, model=method.head, way=_WAY, shot=SHOTS, queries=QUERIES, progress=False
        )
        accuracy = run(episodes=few).accuracy
        _check_agreement(method, "the loop", accuracy, batched_loop(data, few, _BATCH_SIZES[0], method.batched))
        calls: dict[Any, Callable[[], Any]] = {"ours": functools.partial(run, episodes=count)}
        calls |= {size: functools.partial(batched_loop, data, count, size, method.batched) for size in _BATCH_SIZES}
        if easyfsl is not None:
            calls["easyfsl"] = functools.partial(easyfsl_loop, data, few, method.in_easyfsl(easyfsl))
            _check_agreement(method, "easyfsl", accuracy, calls["easyfsl"]())
        seconds = best_seconds(calls, visits)
        ours = seconds["ours"] / count
        loop = min(seconds[size] for size in _BATCH_SIZES) / count
        peer = ["–", "–"] if easyfsl is None else _beside(seconds["easyfsl"] / few, ours)
        yield [method.name, f"{count:,}", number(1e3 * ours), *_beside(loop, ours), *peer]


def _beside(theirs: float, ours: float) -> list[str]:
    return [number(1e3 * theirs), f"{theirs / ours:.1f}×"]
