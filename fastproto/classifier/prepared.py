"""A classifier's contents, made ready to answer queries."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.classifier.calibration import Calibration, Scale, calibration_of, sample_for_scale, scale_of
from fastproto.classifier.contents import Contents, names_help, shots_of
from fastproto.classifier.decisions import (
    MOST_SHOTS_FOR_RIDGE,
    MOST_SHOTS_TO_TRY_RIDGE,
    Decisions,
    candidates_for,
    is_clearly_worse,
)
from fastproto.classifier.pool_regression import PooledSupport, PoolRegression, Solution
from fastproto.classifier.rejection import Rejection
from fastproto.devices import upload
from fastproto.models.batches import first_tensor
from fastproto.models.heads.solutions import Solutions, solved
from fastproto.models.model import Encoded
from fastproto.models.search.topk import best_of
from fastproto.models.through_forward import for_scoring
from fastproto.models.untrained import Untrained, has_undecided_head
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.ops.weighted_sqdist import weighted_sqdist
from fastproto.scoring.class_rows import ClassRows
from fastproto.scoring.encoding import refuse_nan, rows_of
from fastproto.scoring.head_selection import choose_head
from fastproto.scoring.held_out import MOST_HELD_OUT, HeldOut, score_all_classes, score_folds, search_classes
from fastproto.scoring.support_set import SupportSet

_MANY_CLASSES = 1024  # beyond these, the head and the scale come from searches, which do not score every class
_NUMBERS_AT_ONCE = 1 << 22


class Answers(NamedTuple):
    """Each query's k best classes, best first. All are (Q, k), and on the CPU."""

    classes: Tensor
    logits: Tensor
    probabilities: Tensor  # NaN unless they were asked for


class PreparedClassifier:
    """Takes the decisions that were made before, or makes each one when it is first needed.

    The best classes need only the head. Scores also need the scale. Probabilities and the threshold need the whole
    calibration, for which the held-out examples are scored against every class.
    """

    @torch.no_grad()
    def __init__(
        self,
        contents: Contents,
        decisions: Decisions | None,
        shortlist: int | None,
        stored: Mapping[str, Tensor] | None = None,
        most_for_ridge: int = MOST_SHOTS_TO_TRY_RIDGE,
    ) -> None:
        model = contents.source.model
        self.contents = contents
        self.labels = contents.classes.tolist()
        self.known_decisions = decisions
        self.shortlist = shortlist
        self.uses_names = decisions.uses_names if decisions else names_help(contents)
        self.shots = shots_of(contents, self.uses_names, with_groups=decisions is None)
        self.is_trained = not isinstance(model, Untrained)
        self.searches = self.is_trained or len(self.labels) > _MANY_CLASSES
        self.fair_accuracy: float | None = None
        if has_undecided_head(model) and decisions:
            model = model.with_head(decisions.head)
        elif has_undecided_head(model):
            score = search_classes if self.searches else score_all_classes
            candidates = candidates_for(model, self.shots, most_for_ridge)
            model, held_out, fair_accuracy = choose_head(model, [self.shots], candidates, score)
            if not self.searches:
                self.held_out = held_out
                self.fair_accuracy = fair_accuracy
        self.model = for_scoring(model).eval()
        self.uses_pool = decisions.uses_pool if decisions else False
        regression = None if decisions else self._regression()
        if regression:
            self._try_pool(regression)
        self.solutions = Solutions(stored)
        with self.solutions.in_use():
            self.support = self._support(regression)

    def _regression(self) -> PoolRegression | None:
        pool = self.contents.pool_apart_from_examples() if len(self.shots.classes) <= MOST_SHOTS_FOR_RIDGE else None
        return pool and PoolRegression(self.shots, pool.vectors)

    def _try_pool(self, regression: PoolRegression) -> None:
        """Held-out examples are too few to show a gain of a point or two, so the pool has the benefit of the doubt."""
        held_out = regression.held_out(self.shots.folds(MOST_HELD_OUT))
        if held_out and self.held_out and is_clearly_worse(held_out, self.held_out):
            text = f"the unlabelled rows lower the held-out accuracy to {held_out.accuracy:.1%}, so they are not used"
            logging.getLogger("fastproto").info(text)
            return
        if self.model.name != "ridge":
            text = f"the head ridge takes the place of {self.model.name}, since it alone learns from unlabelled rows"
            logging.getLogger("fastproto").info(text)
        self.uses_pool, self.searches, self.fair_accuracy = True, False, None
        self.held_out = held_out
        self.model = Untrained(self.model, "ridge").eval()

    def _support(self, regression: PoolRegression | None) -> SupportSet:
        if not self.uses_pool:
            rows = torch.arange(len(self.shots.classes))
            return SupportSet(self.model, self.shots.encoded, rows, self.shots.classes, self.shortlist)

        def solve() -> Solution:
            found = regression or self._regression()
            assert found is not None
            return found.solution()

        vectors = first_tensor(self.shots.encoded)
        return PooledSupport(Solution(*solved("ridge with a pool", vectors, 2, solve)), vectors.device)

    @functools.cached_property
    def held_out(self) -> HeldOut | None:
        """By leave-one-out, against every class. None if no class has an example to spare."""
        most = 100 if self.model.takes_shortlist else MOST_HELD_OUT  # a model that needs a shortlist is slow
        return score_folds(self.model, self.shots, self.shots.folds(most), shortlist=self.shortlist)

    @functools.cached_property
    def sample(self) -> HeldOut:
        """The results that the scale is taken from."""
        if self.searches or self.held_out is None:
            return sample_for_scale(self.model, self.shots, self.shortlist)
        return self.held_out

    @property
    def scale(self) -> Scale:
        return self.known_decisions.calibration.scale if self.known_decisions else scale_of(self.sample)

    @property
    def decisions(self) -> Decisions:
        if self.known_decisions is None:
            if self.is_trained or self.held_out is None:
                calibration = Calibration.of_sample(self.sample).with_figures(self.held_out, self.labels)
            else:
                calibration = dataclasses.replace(calibration_of(self.held_out, self.labels), scale=self.scale)
            if self.fair_accuracy is not None and self.fair_accuracy < (calibration.accuracy or 0):
                calibration = dataclasses.replace(calibration, accuracy=self.fair_accuracy)
            self.known_decisions = Decisions(self.model.name, self.uses_names, calibration, "examples", self.uses_pool)
        return self.known_decisions

    @torch.no_grad()
    def rejected_examples(self, rejection: Rejection) -> Tensor:
        """Whether each example is rejected when it is held out. It is empty if no class has one to spare."""
        regression = self._regression() if self.uses_pool else None
        held_out = regression.held_out(self.shots.folds(MOST_HELD_OUT)) if regression else self.held_out
        if held_out is None:
            return torch.zeros(0, dtype=torch.bool)
        answers = self.decisions.calibration.with_figures(held_out, self.labels).answer_table
        probabilities, logits, _ = answers.T
        return rejection.rejects(logits, probabilities)

    def calibrated_on(self, query: Encoded, truth: Tensor) -> Decisions:
        """The decisions, with a calibration from other labelled examples."""
        calibration = calibration_of(score_all_classes(self.support, query, truth), self.labels)
        return Decisions(self.model.name, self.uses_names, calibration, "given", self.uses_pool)

    @torch.no_grad()
    def probabilities(self, query: Encoded) -> Tensor:
        """(Q, N), on the CPU."""
        softmax = self.decisions.calibration.softmax
        chunks = [softmax.log_probabilities(logits).exp() for logits in self.support.logits_in_chunks(query)]
        probabilities = torch.cat(chunks).cpu()
        refuse_nan(probabilities)
        return probabilities

    @torch.no_grad()
    def answers(self, query: Encoded, k: int, with_probabilities: bool = False) -> Answers:
        if with_probabilities:
            softmax = self.decisions.calibration.softmax
            parts = []
            for logits in self.support.logits_in_chunks(query):
                best, classes = best_of(logits, k)
                parts.append((best, classes, softmax.log_probabilities(logits).gather(1, classes).exp()))
            best, classes, probabilities = (torch.cat(field).cpu() for field in zip(*parts, strict=True))
        else:
            best, classes = (x.cpu() for x in self.support.topk(query, k))
            probabilities = torch.full_like(best, torch.nan)
        refuse_nan(best)
        return Answers(classes, best.double(), probabilities.double())

    @torch.no_grad()
    def examples_behind(self, query: Encoded, classes: Tensor) -> list[list[str]]:
        """For some classes (Q, k) of each query, the nearest example. A trained model's attention knows better."""
        find = self.support.heaviest_shots if self.is_trained else self._nearest_shots
        rows = torch.stack([find(query, column) for column in classes.T], 1)
        return [list(map(self._text_of, of_one_query)) for of_one_query in rows.tolist()]

    @functools.cached_property
    def _quotable_rows(self) -> ClassRows:
        """Each class's examples; or its name and description, if it has none."""
        classes = self.shots.classes
        is_example = torch.arange(len(classes)) < self.shots.example_count
        has_no_example = classes[is_example].bincount(minlength=len(self.labels)) == 0
        rows = (is_example | has_no_example[classes]).nonzero().flatten()
        return ClassRows(rows, classes[rows])

    def _nearest_shots(self, query: Encoded, classes: Tensor) -> Tensor:
        """The row of the nearest shot in one class of each query."""
        queries, vectors = first_tensor(query), first_tensor(self.shots.encoded)
        nearest = torch.empty_like(classes, device=queries.device)
        for whole in self._quotable_rows.parts(classes):
            is_shared = len(whole.places) == 1
            numbers_a_query = self._quotable_rows.rows_of(whole).shape[1] * vectors.shape[1]
            for part in [whole] if is_shared else whole.split(max(1, _NUMBERS_AT_ONCE // numbers_a_query)):
                rows = upload(self._quotable_rows.rows_of(part), queries.device)
                asked, shots = rows_of(queries, part.queries), rows_of(vectors, rows)
                if is_shared:
                    _, slots = nearest_prototypes(asked, shots[0])
                else:
                    slots = weighted_sqdist(asked.unsqueeze(1), shots).argmin(-1)
                nearest[upload(part.queries, queries.device)] = rows.take_along_dim(slots, 1).flatten()
        return nearest

    def _text_of(self, row: int) -> str:
        if row >= self.shots.example_count:
            return self.shots.hints[row - self.shots.example_count]
        text = self.contents.texts[row] if self.contents.texts else None
        return text or f"row {self.contents.known_rows[row]}"
