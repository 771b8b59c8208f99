"""Intervals for accuracies that vary with both the training seed and the draw of episodes.

A group's results are a matrix with a row for each seed and a column for each episode. All groups share the episodes,
and each has seeds of its own. This is a two-way analysis of variance with random effects.
"""

import math
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    mean: float
    ci95: float  # half the width of the 95% interval


class _Part(NamedTuple):
    """One source of an estimate's variance."""

    variance: float
    freedom: int


def estimate(results: np.ndarray, baseline: np.ndarray | None = None) -> Estimate:
    """The mean of `results`, less that of `baseline`. A group with one seed adds no variance for seeds."""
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
    return Estimate(float(by_episode.mean()), margin)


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
