"""What an evaluation found."""

import math
from collections import Counter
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
        self.asked, self.answered, self.right = np.zeros((3, classes), np.int64)
        self.episodes: dict[int, float] = {}
        self.within_k = self.listed = 0
        self.mistakes = Counter[int]()

    def add(self, first: int, truth: np.ndarray, ranked: np.ndarray, listed: int = 0) -> None:
        """For episodes from `first`: each query's class (B, Q), and its best classes (B, Q, k)."""
        hits, best, classes = ranked == truth[..., None], ranked[..., 0], len(self.asked)
        self.episodes.update(enumerate(hits[..., 0].mean(1).tolist(), first))
        self.within_k, self.listed = self.within_k + int(hits.sum()), self.listed + listed
        for total, values in [(self.asked, truth), (self.answered, best), (self.right, truth[hits[..., 0]])]:
            total += np.bincount(values.ravel(), minlength=classes)
        self.mistakes.update((truth * classes + best)[~hits[..., 0]].tolist())

    def merge(self, other: "Tally") -> "Tally":
        for name in ("asked", "answered", "right", "within_k", "listed", "mistakes"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.episodes |= other.episodes
        return self

    def figures(self, labels: Sequence[Any]) -> dict[str, Any]:
        """Fields of a `Report`. Macro-F1 is over the classes that were asked or answered."""
        accuracies, total = np.array([self.episodes[i] for i in sorted(self.episodes)]), int(self.asked.sum())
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
            for label, asked, answered, right in zip(
                labels, self.asked.tolist(), self.answered.tolist(), self.right.tolist(), strict=True
            )
            if asked + answered
        ]
        worst = sorted(self.mistakes.items(), key=lambda item: (-item[1], item[0]))[:_CONFUSIONS]
        return {
            "accuracy": accuracy,
            "ci95": 1.96 * math.sqrt(variance / len(accuracies)),
            "top_k_accuracy": self.within_k / total,
            "macro_f1": sum(row["f1"] for row in per_class) / len(per_class),
            "per_class": per_class,
            "confusions": [
                {"label": labels[pair // len(labels)], "predicted": labels[pair % len(labels)], "count": count}
                for pair, count in worst
            ],
        }
