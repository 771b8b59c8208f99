"""Intervals for accuracies that vary with the draw of episodes, and perhaps also with the training seed.

A group's results are a matrix with a row for each seed and a column for each episode. All groups share the episodes,
and each has seeds of its own. This is a two-way analysis of variance with random effects.
"""

import math
from typing import NamedTuple

import numpy as np

from fastproto.scoring.intervals import Z_95, wilson_interval

_ENOUGH_EPISODES = 30  # for their spread to be trusted
_ALIKE = 1e-12


def interval_over_episodes(accuracies: np.ndarray, count: int) -> list[float]:
    """The ends of the mean's 95% interval, from the spread of the episodes.

    If they are few or all score alike, it is widened to Wilson's interval for `count` queries.
    """
    mean = float(accuracies.mean())
    margin = Z_95 * math.sqrt(accuracies.var(ddof=1) / len(accuracies)) if len(accuracies) > 1 else 0.0
    low, high = wilson_interval(mean * count, count) if spread_says_little(accuracies) else (mean, mean)
    return [max(0.0, min(low, mean - margin)), min(1.0, max(high, mean + margin))]


def spread_says_little(by_episode: np.ndarray) -> bool:
    return len(by_episode) < _ENOUGH_EPISODES or bool(np.ptp(by_episode) < _ALIKE)


def margin_of(mean: float, low: float, high: float) -> float:
    """The distance to the farther end."""
    return max(mean - low, high - mean)


def plus_minus(margin: float) -> str:
    """In points. A margin is never rounded to nothing."""
    return f"± {max(100 * margin, 0.01):.2f}"


class Estimate(NamedTuple):
    mean: float
    ci95: float  # half the width of the 95% interval


class _Part(NamedTuple):
    """One source of an estimate's variance."""

    variance: float
    freedom: int


def estimate(results: np.ndarray, baseline: np.ndarray | None = None, count: int | None = None) -> Estimate:
    """The mean of `results`, less that of `baseline`. A group with one seed adds no variance for seeds.

    With the `count` of the queries, episodes that are few or all alike get at least Wilson's margin.
    """
    groups = [results] if baseline is None else [results, baseline]
    by_episode = results.mean(0) - (0 if baseline is None else baseline.mean(0))
    episodes = len(by_episode)
    of_episodes = by_episode.var(ddof=1) / episodes
    parts = []
    for group in groups:
        seeds = len(group)
        if seeds > 1:
            parts.append(_Part(group.mean(1).var(ddof=1) / seeds, seeds - 1))
            # A seed's luck in single episodes is in the spread of the seeds too, and must count only once.
            of_episodes -= _residual_variance(group) / (seeds * episodes)
    # Pooling the degrees of freedom of a few seeds with those of many episodes would cover only 92% at times.
    margin = math.hypot(_margin(parts), _margin([_Part(max(of_episodes, 0.0), episodes - 1)]))
    mean = float(by_episode.mean())
    if count is not None and spread_says_little(by_episode):
        margin = max(margin, margin_of(abs(mean), *wilson_interval(abs(mean) * count, count)))
    return Estimate(mean, margin)


def _margin(parts: list[_Part]) -> float:
    """Half the width of Welch's 95% interval."""
    from scipy import stats  # slow to import

    variance = sum(part.variance for part in parts)
    if variance == 0:
        return 0.0
    freedom = 1 / sum((part.variance / variance) ** 2 / part.freedom for part in parts)
    return float(stats.t.ppf(0.975, freedom)) * math.sqrt(variance)


def _residual_variance(results: np.ndarray) -> float:
    seeds, episodes = results.shape
    residuals = results - results.mean(0) - results.mean(1, keepdims=True) + results.mean()
    return float(np.square(residuals).sum() / ((seeds - 1) * (episodes - 1)))
