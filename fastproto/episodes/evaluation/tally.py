"""Counts of a model's answers, and the figures that follow from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto.episodes.evaluation.intervals import interval_over_episodes, margin_of

_CONFUSIONS = 20
_MOST_UNCOUNTED_BATCHES = 100


class Counts(NamedTuple):
    """What a report was made from."""

    tally: "Tally"
    labels: Sequence[Any]  # of the tally's classes


class Tally:
    """Tallies can be merged across processes, in any order."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.queries = 0
        self.on_shortlist = 0
        self.accuracies: dict[int, float] = {}  # by the episode's number
        self.top_k_accuracies: dict[int, float] = {}
        # The confusion matrix is sparse. A pair of a true class and an answer is the number class · classes + answer.
        self.pairs = np.empty(0, np.int64)
        self.counts = np.empty(0, np.int64)
        self.uncounted: list[np.ndarray] = []  # pairs are counted for many batches at once

    def add(self, first_episode: int, truth: np.ndarray, ranked: np.ndarray) -> None:
        """For consecutive episodes: each query's class (B, Q), and its best classes (B, Q, k)."""
        hits = ranked == truth[..., None]
        self.accuracies.update(enumerate(hits[..., 0].mean(1).tolist(), first_episode))
        self.top_k_accuracies.update(enumerate(hits.any(2).mean(1).tolist(), first_episode))
        self.queries += truth.size
        self.uncounted.append((truth * self.classes + ranked[..., 0]).ravel())
        if len(self.uncounted) >= _MOST_UNCOUNTED_BATCHES:
            self._count_pairs()

    def merge(self, other: "Tally") -> "Tally":
        self.queries += other.queries
        self.on_shortlist += other.on_shortlist
        self.accuracies |= other.accuracies
        self.top_k_accuracies |= other.top_k_accuracies
        self.uncounted += other.uncounted
        self._add_counts(other.pairs, other.counts)
        return self

    def _count_pairs(self) -> None:
        if self.uncounted:
            self._add_counts(*np.unique(np.concatenate(self.uncounted), return_counts=True))
            self.uncounted = []

    def _add_counts(self, pairs: np.ndarray, counts: np.ndarray) -> None:
        self.pairs, places = np.unique(np.concatenate([self.pairs, pairs]), return_inverse=True)
        self.counts = np.bincount(places, np.concatenate([self.counts, counts])).astype(np.int64)

    def episode_accuracies(self) -> np.ndarray:
        return np.array([self.accuracies[episode] for episode in sorted(self.accuracies)])

    def matrix(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The classes with most mistakes, in ascending order; and the share of each one's queries that each got."""
        self._count_pairs()
        truth, answers = np.divmod(self.pairs, self.classes)
        mistakes = self.counts * (truth != answers)
        involved = np.bincount(np.concatenate([truth, answers]), np.tile(mistakes, 2), self.classes)
        chosen = np.sort(np.argsort(-involved, kind="stable")[:most])
        is_shown = np.isin(truth, chosen) & np.isin(answers, chosen)
        counts = np.zeros((len(chosen), len(chosen)))
        counts[chosen.searchsorted(truth[is_shown]), chosen.searchsorted(answers[is_shown])] = self.counts[is_shown]
        times_asked = np.bincount(truth, self.counts, self.classes)[chosen]
        return chosen, counts / times_asked.clip(min=1)[:, None]

    def figures(self, labels: Sequence[Any], rows: int | None = None) -> dict[str, Any]:
        """Fields of a `Report`. The queries were drawn from so many `rows`, and one that is asked again is no news."""
        self._count_pairs()
        accuracies = self.episode_accuracies()
        accuracy = float(accuracies.mean())
        top_k_accuracies = np.array([share for _, share in sorted(self.top_k_accuracies.items())])
        count = min(self.queries, rows or self.queries)
        interval = interval_over_episodes(accuracies, count)
        per_class = self._per_class(labels)
        return {
            "counts": Counts(self, labels),
            "episodes": len(accuracies),
            "accuracy": accuracy,
            "ci95": margin_of(accuracy, *interval),
            "interval": interval,
            "scored": self.queries,
            "top_k_accuracy": float(top_k_accuracies.mean()),
            "top_k_interval": interval_over_episodes(top_k_accuracies, count),
            "macro_f1": sum(row["f1"] for row in per_class) / len(per_class),
            "per_class": per_class,
            "confusions": self._confusions(labels),
        }

    def _per_class(self, labels: Sequence[Any]) -> list[dict[str, Any]]:
        """A row for each class that was asked or answered."""

        def totals(classes: np.ndarray, counts: np.ndarray) -> list[int]:
            return np.bincount(classes, counts, minlength=self.classes).astype(int).tolist()

        truth, answers = np.divmod(self.pairs, self.classes)
        times_asked = totals(truth, self.counts)
        times_answered = totals(answers, self.counts)
        times_right = totals(truth, self.counts * (truth == answers))
        return [
            {
                "label": label,
                "queries": asked,
                "precision": right / max(answered, 1),
                "recall": right / max(asked, 1),
                "f1": 2 * right / (asked + answered),
            }
            for label, asked, answered, right in zip(labels, times_asked, times_answered, times_right, strict=True)
            if asked + answered
        ]

    def _confusions(self, labels: Sequence[Any]) -> list[dict[str, Any]]:
        truth, answers = np.divmod(self.pairs, self.classes)
        mistakes = self.counts * (truth != answers)
        worst = [i for i in np.argsort(-mistakes, kind="stable")[:_CONFUSIONS] if mistakes[i]]
        return [{"label": labels[truth[i]], "predicted": labels[answers[i]], "count": int(mistakes[i])} for i in worst]
