"""What an evaluation found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastproto.data.text import printable

_CONFUSIONS, _SHOWN = 20, 5


@dataclass(frozen=True)
class Report:
    accuracy: float  # from 0 to 1
    ci95: float  # half the width of the 95% interval, over episodes
    episodes: int
    way: int
    shot: int
    queries: int  # a class; 0 when every row is scored against a separate support file
    noise: float
    seed: int
    model: str
    backend: str
    device: str
    classes: int
    sentences: int
    unknown_words: float  # their share of the tokens
    seconds: float
    encoder: str = "cnn"
    top_k: int = 1
    top_k_accuracy: float | None = None
    macro_f1: float | None = None
    shortlist: int | None = None
    shortlist_recall: float | None = None  # the share of queries whose class was on it
    per_class: list[dict[str, Any]] = field(default_factory=list, repr=False, hash=False)
    confusions: list[dict[str, Any]] = field(default_factory=list, repr=False, hash=False)  # the most frequent

    def __str__(self) -> str:
        queries = f"{self.queries} queries a class" if self.queries else "every row a query"
        more = [f"top-{self.top_k} {self.top_k_accuracy:.2%}"] if self.top_k > 1 else []
        more += [] if self.macro_f1 is None else [f"macro-F1 {self.macro_f1:.2%}"]
        lines = [
            f"accuracy {self.accuracy:.2%} ± {self.ci95:.2%} (95% interval)",
            *([f"also     {', '.join(more)}"] if more else []),
            f"setting  {self.way}-way {self.shot}-shot, {queries}, noise {self.noise:g}, {self.episodes} episodes, "
            f"seed {self.seed}",
            f"data     {self.classes} classes, {self.sentences} sentences, {self.unknown_words:.1%} unknown words",
            f"model    {self.model}{'' if self.encoder == 'cnn' else f' over {self.encoder}'}, on the {self.backend} "
            f"back end ({self.device}), in {self.seconds:.1f} s",
        ]
        if self.shortlist:
            lines.append(
                f"note     approximate: a shortlist of {self.shortlist}, with recall {self.shortlist_recall:.2%}"
            )
        weakest = sorted((row for row in self.per_class if row["queries"]), key=lambda row: row["f1"])[:_SHOWN]
        for title, texts in [
            ("weakest", [f"{row['label']} (F1 {row['f1']:.1%})" for row in weakest]),
            ("confused", [f"{x['label']} → {x['predicted']} ({x['count']})" for x in self.confusions[:_SHOWN]]),
        ]:
            lines += [f"{'' if i else title:9}{text}" for i, text in enumerate(texts)]
        return "\n".join(map(printable, lines))


class Tally:
    """Counts that can be added up across processes, in any order."""

    def __init__(self, classes: int) -> None:
        self.classes, self.queries, self.within_k, self.listed = classes, 0, 0, 0
        self.episodes: dict[int, float] = {}
        # Each pair of a class and an answer as one number, with its count; and the pairs still to be counted.
        self.pairs, self.counts, self.waiting = np.empty(0, np.int64), np.empty(0, np.int64), list[np.ndarray]()

    def add(self, first: int, truth: np.ndarray, ranked: np.ndarray, listed: int = 0) -> None:
        """For episodes from `first`: each query's class (B, Q), and its best classes (B, Q, k)."""
        hits = ranked == truth[..., None]
        self.episodes.update(enumerate(hits[..., 0].mean(1).tolist(), first))
        self.queries, self.listed = self.queries + truth.size, self.listed + listed
        self.within_k += int(np.count_nonzero(hits))
        self.waiting.append((truth * self.classes + ranked[..., 0]).ravel())
        if len(self.waiting) >= 100:
            self._count()

    def _count(self) -> None:
        if self.waiting:
            waiting, self.waiting = np.concatenate(self.waiting), []
            self._take(*np.unique(waiting, return_counts=True))

    def _take(self, pairs: np.ndarray, counts: np.ndarray) -> None:
        self.pairs, places = np.unique(np.concatenate([self.pairs, pairs]), return_inverse=True)
        self.counts = np.bincount(places, np.concatenate([self.counts, counts])).astype(np.int64)

    def merge(self, other: "Tally") -> "Tally":
        for name in ("queries", "within_k", "listed", "waiting"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self._take(other.pairs, other.counts)
        self.episodes |= other.episodes
        return self

    def figures(self, labels: Sequence[Any]) -> dict[str, Any]:
        """Fields of a `Report`. Macro-F1 is over the classes that were asked or answered."""
        self._count()
        accuracies, total = np.array([self.episodes[i] for i in sorted(self.episodes)]), self.queries
        truth, answers = np.divmod(self.pairs, self.classes)
        wrong = self.counts * (truth != answers)
        sums = [(truth, self.counts), (answers, self.counts), (truth, self.counts - wrong)]
        totals = [np.bincount(*x, minlength=self.classes).astype(int).tolist() for x in sums]
        accuracy = float(accuracies.mean())
        # One episode has no spread of its own, so its queries stand in.
        variance = accuracies.var(ddof=1) if len(accuracies) > 1 else accuracy * (1 - accuracy) / total
        per_class = [
            {
                "label": label,
                "queries": asked,
                "precision": right / max(answered, 1),
                "recall": right / max(asked, 1),
                "f1": 2 * right / (asked + answered),
            }
            for label, asked, answered, right in zip(labels, *totals, strict=True)
            if asked + answered
        ]
        worst = [i for i in np.argsort(-wrong, kind="stable")[:_CONFUSIONS] if wrong[i]]
        return {
            "accuracy": accuracy,
            "ci95": 1.96 * math.sqrt(variance / len(accuracies)),
            "top_k_accuracy": self.within_k / total,
            "macro_f1": sum(row["f1"] for row in per_class) / len(per_class),
            "per_class": per_class,
            "confusions": [
                {"label": labels[truth[i]], "predicted": labels[answers[i]], "count": int(wrong[i])} for i in worst
            ],
        }
