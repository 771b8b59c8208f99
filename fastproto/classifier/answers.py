"""The rows of results that `predict` and `FewShotClassifier.classify` give."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastproto.arguments import argument
from fastproto.classifier.rejection import Aims, Rejection, rejection_for
from fastproto.classifier.snapshot import Snapshot
from fastproto.data.examples import Examples
from fastproto.models.encoders.cuts import CutTexts
from fastproto.scoring.progress import progress_bar
from fastproto.settings.evaluation import AnswerConfig

Cells = dict[str, Any]


class AnswerRows:
    """Answers queries with a fitted classifier.

    Args:
        columns: those of each class in a row. Without "probability", only the best classes are scored.
        aims: what sets the thresholds on the best class's logit and probability.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        config: AnswerConfig,
        columns: Sequence[str],
        aims: Aims,
        cache_queries: bool,
    ) -> None:
        self.snapshot = snapshot
        self.cache_queries = cache_queries
        self.config = config
        self.columns = columns
        self.aims = aims
        self.may_reject = any(aims) or bool(config.reject_below)
        if self.may_reject and config.reject_label in snapshot.contents.classes.tolist():
            raise ValueError(
                f"{config.reject_label!r} is a class of the support set; choose another {argument('reject_label')}"
            )
        self.k = min(config.top_k, len(snapshot.contents.classes), snapshot.shortlist or config.top_k)
        if self.k < config.top_k:
            text = f"{argument('top_k')} is {config.top_k}, and there are only {self.k} classes to give"
            warnings.warn(text, stacklevel=3)

    def stream(self, queries: Iterable[Any], progress: bool, cuts: CutTexts) -> Iterator[Cells]:
        """A row for each query. A query that is None gets empty cells."""
        suffixes = ["", *(f"_{rank}" for rank in range(2, self.k + 1))]
        no_answer = [dict.fromkeys(self.columns)] * self.k
        numbered = enumerate(queries, 1)
        with progress_bar(None, "query", progress) as bar:
            while batch := list(itertools.islice(numbered, self.config.queries_at_once)):
                examples = [example for _, example in batch if example is not None]
                rows = [number for number, example in batch if example is not None]
                with cuts.collecting():
                    found = iter(self._cells(examples, rows) if examples else [])
                for number, example in batch:
                    row = {"row": number, "text": "" if example is None else example.as_written()}
                    for suffix, cells in zip(suffixes, no_answer if example is None else next(found), strict=True):
                        row |= {name + suffix: cells[name] for name in self.columns}
                    yield row
                bar.update(len(batch))
        cuts.report()

    def _cells(self, examples: Examples, rows: Sequence[int]) -> list[list[Cells]]:
        """For each query, the cells of its best classes."""
        query = self.snapshot.encoded(examples, is_cached=self.cache_queries, rows=rows)
        prepared = self.snapshot.prepared()
        classes, logits, probabilities = prepared.answers(query, self.k, "probability" in self.columns)
        scores = prepared.scale.scores(logits)
        rejection = rejection_for(prepared.decisions.calibration, self.aims) if any(self.aims) else Rejection()
        are_rejected = rejection.rejects(logits[:, 0], probabilities[:, 0]).tolist()

        def cells_of(number: int, score: float, probability: float, example: str) -> Cells:
            figures = {"score": round(score, 4), "probability": round(probability, 4)}
            return {"label": prepared.labels[number], **figures, "example": example}

        fields = classes.tolist(), scores.tolist(), probabilities.tolist(), prepared.examples_behind(query, classes)
        answers = [list(map(cells_of, *of_one_query)) for of_one_query in zip(*fields, strict=True)]
        for (best, *_), is_rejected in zip(answers, are_rejected, strict=True):
            if is_rejected or best["score"] < self.config.reject_below:
                best["label"] = self.config.reject_label
        return answers
