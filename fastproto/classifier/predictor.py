"""Classifies queries by a support set of labelled examples."""

import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastproto.classifier.answers import (
    QUERIES_AT_ONCE,
    answer_rows,
    check_answer_options,
    classes_to_give,
)
from fastproto.classifier.calibration import Scale, measure_scale
from fastproto.data.examples import Examples
from fastproto.data.reading import as_examples, as_queries
from fastproto.models import Model
from fastproto.models.batches import first_tensor
from fastproto.models.encoders.cache import storing
from fastproto.models.encoders.cuts import CutTexts
from fastproto.models.model import Encoded
from fastproto.models.through_forward import for_scoring
from fastproto.models.untrained import has_undecided_head
from fastproto.scoring.encoding import encode_examples, refuse_nan
from fastproto.scoring.head_selection import choose_head
from fastproto.scoring.resolving import Source, resolve_model
from fastproto.scoring.support_set import SupportSet


class Choice(NamedTuple):
    """One of a query's best classes."""

    number: int  # of the class
    score: float  # from 0 to 1
    shot: int  # the row of the support example that weighed most


class Predictor:
    """Holds the encoded support, whose rows have the `classes` 0 to N − 1. Choosing and preparing are done once."""

    @torch.no_grad()
    def __init__(self, model: Model, encoded: Encoded, classes: Tensor, shortlist: int | None = None) -> None:
        self.encoded = encoded
        self.classes = classes.to(first_tensor(encoded).device)
        self.shortlist = shortlist
        if has_undecided_head(model):
            model = choose_head(model, [(model.vectors_in(encoded), self.classes)])
        self.model = for_scoring(model).eval()
        rows = torch.arange(len(classes), device=self.classes.device)
        self.support = SupportSet(self.model, encoded, rows, self.classes, shortlist)

    @functools.cached_property
    @torch.no_grad()
    def scale(self) -> Scale:
        enough = 100 if self.model.takes_shortlist else 1000  # a model that needs a shortlist is slow
        return measure_scale(self.model, self.encoded, self.classes, self.shortlist, enough)

    @torch.no_grad()
    def topk(self, query: Encoded, k: int) -> tuple[Tensor, Tensor]:
        logits, classes = self.support.topk(query, k)
        refuse_nan(logits)
        return logits, classes

    @torch.no_grad()
    def choices(self, query: Encoded, k: int) -> list[list[Choice]]:
        """Each query's k best classes, best first."""
        logits, classes = self.topk(query, k)
        shots = torch.stack([self.support.heaviest_shots(query, column) for column in classes.T], 1)
        fields = zip(classes.tolist(), self.scale.scores(logits).tolist(), shots.tolist(), strict=True)
        return [list(map(Choice, *of_one_query)) for of_one_query in fields]


def predict(
    queries: Iterable[Any],
    support: Examples,
    checkpoint: Source | None = None,
    *,
    encoder: str | nn.Module | None = None,
    model: Any = None,
    top_k: int = 1,
    reject_below: float = 0.0,
    reject_label: str = "none of these",
    shortlist: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    precision: str | None = None,
    cache_queries: bool = False,
    queries_at_once: int = QUERIES_AT_ONCE,
) -> Iterator[dict[str, Any]]:
    """One row of results for each query, in order, reading a few thousand queries at a time.

    Args:
        queries: texts, examples whose labels are ignored, a DataFrame or a Hugging Face data set. An empty text gets
            a row with no label, as does the None that `read_examples` gives for one.
        top_k: the classes to give; those after the first are in `label_2`, `score_2`, `example_2` and so on.
        reject_below: a query whose best score is lower gets `reject_label`. Scores run from 0 to 1.
        cache_queries: keep the queries' vectors in the cache on disk, as the support's are.
        queries_at_once: 1 answers each query before the next is read.

    The other arguments are those of `evaluate`.
    """
    queries = as_queries(queries)
    support = as_examples(support, "support")
    labels = sorted({example.label for example in support})
    check_answer_options(top_k, reject_below, reject_label if reject_below else None, labels)
    network = resolve_model(support, checkpoint, encoder, model, shortlist, device, precision).model
    class_of_label = {label: number for number, label in enumerate(labels)}
    classes = torch.tensor([class_of_label[example.label] for example in support])
    cuts = CutTexts()
    with cuts.collecting():
        predictor = Predictor(network, encode_examples(network, support, progress), classes, shortlist)
    k = classes_to_give(top_k, predictor.support.largest_k)
    if shortlist:
        logging.getLogger("fastproto").info(
            f"approximate: the {shortlist} nearest classes are scored; they held the right one for "
            f"{predictor.scale.recall:.1%} of held-out support examples"
        )

    def cells_of(choice: Choice) -> dict[str, Any]:
        example = support[choice.shot].as_written() or f"row {choice.shot + 1}"
        return {"label": labels[choice.number], "score": round(choice.score, 4), "example": example}

    def answer(examples: Examples) -> Iterator[list[dict[str, Any]]]:
        with storing(cache_queries):
            encoded = encode_examples(network, examples)
        for choices in predictor.choices(encoded, k):
            cells = list(map(cells_of, choices))
            if choices[0].score < reject_below:
                cells[0]["label"] = reject_label
            yield cells

    return answer_rows(queries, answer, ("label", "score", "example"), k, queries_at_once, progress, cuts)
