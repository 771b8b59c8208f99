"""What an evaluation found."""

import math
import time
from dataclasses import InitVar, dataclass, field
from typing import Any

from fastproto.backends import backend_for
from fastproto.data.text import printable
from fastproto.episodes.evaluation.intervals import plus_minus
from fastproto.episodes.evaluation.tally import Counts
from fastproto.models import Model
from fastproto.scoring.intervals import format_interval, wilson_interval

TRAINED_ON_TEST_CLASSES = " (trained on test classes)"  # after a name in a table
_SHOWN = 5  # of the weakest classes, and of the confusions


@dataclass(frozen=True)
class Report:
    """What `evaluate` found. The fields are the keys of the command's JSON output. Shares are from 0 to 1.

    Attributes:
        accuracy, episode_accuracies: the mean over episodes, and each one's own in the sampler's order.
        interval, ci95: the ends of its 95% interval, and the distance to the farther one. That is 1.96 standard errors
            of the mean, widened to Wilson's interval if the episodes are fewer than 30 or all score alike.
        scored: the queries that the accuracy counts.
        left_out: the rows that were not scored, since they are among the examples or repeat another row.
        trained_classes: how many of the classes the model was trained on.
        top_k, top_k_accuracy, top_k_interval: how often the class is among the best `top_k`, which is 1 if there are
            no more classes than were asked for.
        macro_f1, per_class: over all queries, the mean F1, and each class's `label`, `queries`, `precision`, `recall`
            and `f1`.
        confusions: the 20 most frequent mistakes, each with its `label`, `predicted` and `count`.
        calibration_error: of a classifier, the mean gap between the best class's probability and the accuracy, over
            15 equal bins.
        false_rejects, accuracy_after_rejecting: of a classifier that rejects, the share of the in-scope rows that it
            rejected, and the accuracy with those counted as wrong.
        out_of_scope_caught: the share of the out-of-scope rows that it rejected.
        episodes, way, shot, queries, noise, seed, dirichlet: the setting. A range is a text such as "5..50", and `shot`
            may be "all". `queries` is 0 when every row is scored against a separate support.
        dirichlet_capped: the share of the episodes in which a class had too few rows for its share of the queries.
        descriptions: whether each class had one, beside its shots.
        na_rate, na_threshold: the share of the queries that were none of the above, and the best logit below which
            that was the answer.
        shortlist, shortlist_recall: its length, and the share of the queries whose class was on it.
        model, encoder, backend, device, seconds: what ran, and for how long.
        classes, sentences: the numbers of the data's classes and rows, of whatever kind.
        are_texts, unknown_words: whether the rows are texts, and the share of their tokens that the vocabulary lacks.
    """

    accuracy: float
    ci95: float
    episodes: int
    way: int | str
    shot: int | str
    queries: int
    noise: float
    seed: int
    model: str
    backend: str
    device: str
    classes: int
    sentences: int
    unknown_words: float
    seconds: float
    encoder: str = "cnn"
    top_k: int = 1
    top_k_accuracy: float | None = None
    macro_f1: float | None = None
    shortlist: int | None = None
    shortlist_recall: float | None = None
    per_class: list[dict[str, Any]] = field(default_factory=list, repr=False, hash=False)
    confusions: list[dict[str, Any]] = field(default_factory=list, repr=False, hash=False)
    calibration_error: float | None = None
    false_rejects: float | None = None
    accuracy_after_rejecting: float | None = None
    out_of_scope_caught: float | None = None
    descriptions: bool = False
    na_rate: float = 0.0
    na_threshold: float | None = None
    counts: InitVar[Counts | None] = None  # for comparisons and pictures; no field, so that the fields stay plain data
    left_out: int = 0
    scored: int = 0
    interval: list[float] = field(default_factory=lambda: [0.0, 1.0], hash=False)
    top_k_interval: list[float] = field(default_factory=lambda: [0.0, 1.0], hash=False)
    trained_classes: int = 0
    dirichlet: float | None = None
    dirichlet_capped: float = 0.0
    episode_accuracies: list[float] = field(default_factory=list, repr=False, hash=False)
    are_texts: bool = True

    def __post_init__(self, counts: Counts | None) -> None:
        object.__setattr__(self, "_counts", counts)

    def all_counts(self) -> Counts:
        counts = vars(self).get("_counts")
        if counts is None:
            raise ValueError("this report has only its figures; use one that `evaluate` returned")
        return counts

    def accuracy_in_words(self) -> str:
        """With its interval, its count, and whether the classes were new to the model."""
        low, high = self.interval
        spread = f"({format_interval(low, high, 2)})"
        if math.isclose(self.accuracy - low, high - self.accuracy):
            spread = f"{plus_minus(self.ci95)}% (95% interval)"
        text = f"{self.accuracy:.2%} {spread}, on {self.scored:,} queries"
        if self.trained_classes:
            text += f"; the model was trained on {self.trained_classes} of these {self.classes} classes"
        return text

    def notes_on_queries(self) -> list[str]:
        capped = round(self.dirichlet_capped * self.episodes)
        return [capped_in_words(capped, self.episodes)] if capped else []

    def __str__(self) -> str:
        other_figures = []
        if self.top_k > 1:
            top_low, top_high = self.top_k_interval
            other_figures.append(
                f"top-{self.top_k} {self.top_k_accuracy:.2%} ({format_interval(top_low, top_high, 2)})"
            )
        if self.macro_f1 is not None:
            other_figures.append(f"macro-F1 {self.macro_f1:.2%}")
        if self.calibration_error is not None:
            other_figures.append(f"calibration error {self.calibration_error:.3f}")
        rejects = []
        if self.false_rejects is not None and self.accuracy_after_rejecting is not None:
            interval = wilson_interval(self.accuracy_after_rejecting * self.scored, self.scored)
            rejects.append(
                f"{self.false_rejects:.2%} of in-scope rows, leaving {self.accuracy_after_rejecting:.2%} right "
                f"of {self.scored:,} ({format_interval(*interval, 2)})"
            )
        if self.out_of_scope_caught is not None:
            rejects.append(f"{self.out_of_scope_caught:.2%} of out-of-scope rows")
        queries = f"{self.queries} queries a class" if self.queries else "every row a query"
        if self.dirichlet is not None:
            queries += f" on average, in Dirichlet({self.dirichlet:g}) shares"
        setting = f"{self.way}-way {self.shot}-shot, {queries}, noise {self.noise:g}"
        setting += f", {self.episodes} episodes, seed {self.seed}"
        if self.descriptions:
            setting += ", with descriptions"
        if self.shot == "all":
            setting = f"{self.way}-way, every example a shot, {queries}"
        model = self.model if self.encoder == "cnn" else f"{self.model} over {self.encoder}"
        rows = f"{self.sentences} examples"
        if self.are_texts:
            rows = f"{self.sentences} sentences, {self.unknown_words:.1%} unknown words"
        notes = self.notes_on_queries()
        if self.na_threshold is not None:
            notes.append(
                f"{self.na_rate:.1%} of the queries are none of the above, which is the answer below a logit of "
                f"{self.na_threshold:.6g}"
            )
        if self.left_out:
            notes.append(f"left out {self.left_out} rows that are among the examples, or repeat another row")
        if self.shortlist:
            notes.append(f"approximate: a shortlist of {self.shortlist}, with recall {self.shortlist_recall:.2%}")
        weakest = sorted((row for row in self.per_class if row["queries"]), key=lambda row: row["f1"])
        sections = {
            "accuracy": [self.accuracy_in_words()],
            "also": [", ".join(other_figures)] if other_figures else [],
            "rejects": rejects,
            "setting": [setting],
            "data": [f"{self.classes} classes, {rows}"],
            "model": [f"{model}, on the {self.backend} back end ({self.device}), in {self.seconds:.1f} s"],
            "note": notes,
            "weakest": [
                f"{row['label']} (F1 {row['f1']:.1%}, on {row['queries']:,} queries)" for row in weakest[:_SHOWN]
            ],
            "confused": [f"{x['label']} → {x['predicted']} ({x['count']})" for x in self.confusions[:_SHOWN]],
        }
        lines = [f"{'' if i else title:9}{text}" for title, texts in sections.items() for i, text in enumerate(texts)]
        return "\n".join(map(printable, lines))


def capped_in_words(capped: int, episodes: int) -> str:
    return (
        f"In {capped:,} of {episodes:,} episodes a class had too few rows for its share of the queries, and the rest "
        "went to the other classes."
    )


def what_ran(model: Model, started: float) -> dict[str, Any]:
    """Fields of a `Report`, for work that `started` at that reading of the performance counter."""
    device = model.encoder.device
    names = {"model": model.name, "encoder": model.encoder.display_name, "backend": backend_for(device)}
    seconds = time.perf_counter() - started
    return names | {"device": str(device), "seconds": seconds, "are_texts": not model.encoder.reads_vectors}
