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


class _Accuracies(NamedTuple):
    """Of some episodes."""

    numbers: np.ndarray
    of_best: np.ndarray
    of_top_k: np.ndarray


class Tally:
    """Tallies can be merged across processes, in any order."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.queries = 0
        self.on_shortlist = 0
        self.batches: list[_Accuracies] = []
        # The confusion matrix is sparse. A pair of a true class and an answer is the number class · classes + answer.
        self.pairs = np.empty(0, np.int64)
        self.counts = np.empty(0, np.int64)
        self.uncounted: list[np.ndarray] = []  # pairs are counted for many batches at once

    def add(self, numbers: np.ndarray | int, truth: np.ndarray, ranked: np.ndarray) -> None:
        """For the episodes of these numbers (B): each query's class (B, Q), and its best classes (B, Q, k)."""
        self.add_best(numbers, truth, ranked[..., 0], (ranked == truth[..., None]).any(2))

    def add_best(self, numbers: np.ndarray | int, truth: np.ndarray, best: np.ndarray, is_in_top_k: np.ndarray) -> None:
        """As `add`, from each query's best class (B, Q) and whether its own is among the k best (B, Q)."""
        self.batches.append(_Accuracies(np.array(numbers, ndmin=1), (best == truth).mean(1), is_in_top_k.mean(1)))
        self.queries += truth.size
        self.uncounted.append((truth * self.classes + best).ravel())
        if len(self.uncounted) >= _MOST_UNCOUNTED_BATCHES:
            self._count_pairs()

    def merge(self, other: "Tally") -> "Tally":
        self.queries += other.queries
        self.on_shortlist += other.on_shortlist
        self.batches += other.batches
        self.uncounted += other.uncounted
        self._add_counts(other.pairs, other.counts)
        return self

    def _count_pairs(self) -> None:
        if not self.uncounted:
            return
        pairs = np.concatenate(self.uncounted)
        self.uncounted = []
        if self.classes**2 > len(pairs):
            self._add_counts(*np.unique(pairs, return_counts=True))
        else:  # a table of all pairs is small, and needs no sorting
            counts = np.bincount(pairs)
            self._add_counts(np.flatnonzero(counts), counts[counts > 0])

    def _add_counts(self, pairs: np.ndarray, counts: np.ndarray) -> None:
        self.pairs, places = np.unique(np.concatenate([self.pairs, pairs]), return_inverse=True)
        self.counts = np.bincount(places, np.concatenate([self.counts, counts])).astype(np.int64)

    def _by_episode(self) -> _Accuracies:
        joined = _Accuracies._make(map(np.concatenate, zip(*self.batches, strict=True)))
        order = joined.numbers.argsort()
        return _Accuracies._make(field[order] for field in joined)

    def times_asked(self, number: int) -> int:
        """How many of the queries were of this class."""
        self._count_pairs()
        return int(self.counts[self.pairs // self.classes == number].sum())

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
        _, accuracies, top_k_accuracies = self._by_episode()
        accuracy = float(accuracies.mean())
        count = min(self.queries, rows or self.queries)
        interval = interval_over_episodes(accuracies, count)
        per_class = self._per_class(labels)
        return {
            "counts": Counts(self, labels),
            "episodes": len(accuracies),
            "episode_accuracies": accuracies.tolist(),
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
