"""A classifier's contents, made ready to answer queries."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.classifier.contents import Contents, names_help, shots_of
from fastproto.classifier.decisions import Calibration, Decisions, calibration_of, choose_among_all_heads
from fastproto.classifier.predictor import Predictor
from fastproto.models.batches import gather_rows
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of
from fastproto.models.untrained import Untrained, has_undecided_head
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.scoring.held_out import HeldOut, joined, leave_out, logits_in_chunks, score_queries

CELLS = ("label", "score", "probability", "example")  # of each class in a row of results


class Answers(NamedTuple):
    """Each query's k best classes, best first; all are (Q, k)."""

    classes: Tensor
    logits: Tensor
    probabilities: Tensor


class PreparedClassifier:
    """Takes the decisions that were made before, or makes them.

    `is_early` is for a classifier that was saved before format 4, and has to predict as it did: it uses no names and no
    ridge, and fits its temperature to 8 classes a query.
    """

    def __init__(self, contents: Contents, decisions: Decisions | None, shortlist: int | None, is_early: bool) -> None:
        model = contents.source.model
        self.contents = contents
        self.labels = contents.classes.tolist()
        self.known_decisions = decisions
        self.keeps_early_scale = is_early or not isinstance(model, Untrained)
        self.uses_names = decisions.uses_names if decisions else not is_early and names_help(contents)
        self.shots = shots_of(contents, self.uses_names)
        self.held_out: HeldOut | None = None
        if has_undecided_head(model) and decisions:
            model = model.with_head(decisions.head)
        elif has_undecided_head(model) and not is_early:
            model, self.held_out = choose_among_all_heads(model, self.shots)
        self.predictor = Predictor(model, self.shots.encoded, self.shots.classes, shortlist)

    @property
    def decisions(self) -> Decisions:
        """Calibrating waits until here, since the best class alone does not need it."""
        if self.known_decisions is None:
            predictor = self.predictor
            held_out = self.held_out or leave_out(predictor.model, self.shots, predictor.shortlist)
            calibration = Calibration(predictor.scale) if held_out is None else self._calibration(held_out)
            self.known_decisions = Decisions(predictor.model.name, self.uses_names, calibration)
        return self.known_decisions

    def _calibration(self, held_out: HeldOut) -> Calibration:
        return calibration_of(held_out, self.labels, self.predictor.scale if self.keeps_early_scale else None)

    def calibrated_on(self, query: Encoded, truth: Tensor) -> Decisions:
        """The decisions, with a calibration from other labelled examples."""
        held_out = joined(score_queries(self.predictor.support, query, truth.to(self.shots.classes.device)))
        assert held_out is not None
        return dataclasses.replace(self.decisions, calibration=calibration_of(held_out, self.labels), origin="given")

    def threshold(self, false_rejects: float | None) -> float:
        """The best logit below which a query is rejected."""
        return self.decisions.calibration.threshold(false_rejects)

    def _logits_and_probabilities(self, query: Encoded) -> Iterator[tuple[Tensor, Tensor]]:
        calibration = self.decisions.calibration
        for logits in logits_in_chunks(self.predictor.support, query):
            yield logits, calibration.log_probabilities(logits).exp()

    @torch.no_grad()
    def probabilities(self, query: Encoded) -> Tensor:
        return torch.cat([probabilities for _, probabilities in self._logits_and_probabilities(query)])

    @torch.no_grad()
    def answers(self, query: Encoded, k: int) -> Answers:
        parts = []
        for logits, probabilities in self._logits_and_probabilities(query):
            best, classes = best_of(logits, k)
            parts.append((classes, best.double(), probabilities.gather(1, classes)))
        return Answers(*map(torch.cat, zip(*parts, strict=True)))

    def cells(self, query: Encoded, k: int) -> Iterator[tuple[float, list[dict[str, Any]]]]:
        """For each query, its best logit and the `CELLS` of its k best classes."""
        classes, logits, probabilities = self.answers(query, k)
        scores = self.decisions.calibration.scale.scores(logits)
        columns = classes.tolist(), scores.tolist(), probabilities.tolist(), self.nearest_shots(query, classes)
        for best_logit, *of_query in zip(logits[:, 0].tolist(), *columns, strict=True):
            yield best_logit, list(map(self._cells_of_class, *of_query))

    def _cells_of_class(self, number: int, score: float, probability: float, example: str) -> dict[str, Any]:
        values = self.labels[number], round(score, 4), round(probability, 4), example
        return dict(zip(CELLS, values, strict=True))

    @functools.cached_property
    def _rows_by_class(self) -> list[Tensor]:
        """Each class's examples; or its name and description, if it has none."""
        classes = self.shots.classes
        examples = classes[: self.shots.example_count].bincount(minlength=len(self.labels)).tolist()
        rows = classes.argsort(stable=True).split(classes.bincount().tolist())
        return [some[: count or None] for some, count in zip(rows, examples, strict=True)]

    @torch.no_grad()
    def nearest_shots(self, query: Encoded, classes: Tensor) -> list[list[str]]:
        """For some classes (Q, k) of each query, the text of the nearest example."""
        model = self.predictor.model
        if not isinstance(model, Untrained):  # a trained model's attention knows better than the distance
            rows = [self.predictor.support.heaviest_shots(query, column).tolist() for column in classes.T]
            return [list(map(self.text_of, of_query)) for of_query in zip(*rows, strict=True)]
        askers: dict[int, list[int]] = {}
        for place, numbers in enumerate(classes.tolist()):
            for number in numbers:
                askers.setdefault(number, []).append(place)
        queries = model.vectors_in(query)
        vectors = model.vectors_in(self.shots.encoded)
        nearest = {}
        for number, places in askers.items():
            own = self._rows_by_class[number]
            asked = queries if len(places) == len(queries) else queries[places]
            _, found = nearest_prototypes(asked, gather_rows(vectors, own))
            nearest[number] = iter(gather_rows(own, found).flatten().tolist())
        return [[self.text_of(next(nearest[number])) for number in numbers] for numbers in classes.tolist()]

    def text_of(self, row: int) -> str:
        if row >= self.shots.example_count:
            return self.shots.hints[row - self.shots.example_count]
        text = self.contents.texts[row] if self.contents.texts else None
        return text or f"row {row + 1}"
