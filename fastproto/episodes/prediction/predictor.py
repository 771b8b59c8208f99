"""Classifies queries by a support set of labelled examples."""

import functools
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastproto.arguments import argument, check_at_least
from fastproto.data.examples import Examples
from fastproto.data.reading import as_examples, as_queries
from fastproto.episodes.encoding import encode_examples, refuse_nan
from fastproto.episodes.prediction.calibration import Scale, measure_scale
from fastproto.episodes.prediction.head_selection import choose_head
from fastproto.episodes.prediction.support_set import SupportSet
from fastproto.episodes.progress import progress_bar
from fastproto.episodes.resolving import Source, resolve_model
from fastproto.models import Model
from fastproto.models.batches import first_tensor, split_batch
from fastproto.models.encoders.cache import storing
from fastproto.models.encoders.cuts import CutTexts
from fastproto.models.model import Encoded
from fastproto.models.through_forward import for_scoring
from fastproto.models.untrained import has_undecided_head

_QUERIES_AT_ONCE = 2048
_LOGITS_AT_ONCE = 1 << 20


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

    @torch.no_grad()
    def probabilities(self, query: Encoded) -> Tensor:
        chunks = split_batch(query, max(1, _LOGITS_AT_ONCE // self.support.count))
        return torch.cat([(self.support.logits(x).double() * self.scale.sharpness).softmax(-1) for x in chunks])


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
) -> Iterator[dict[str, Any]]:
    """One row of results for each query, in order, reading a few thousand queries at a time.

    Args:
        queries: texts, examples whose labels are ignored, a DataFrame or a Hugging Face data set. An empty text gets
            a row with no label, as does the None that `read_examples` gives for one.
        top_k: the classes to give; those after the first are in `label_2`, `score_2`, `example_2` and so on.
        reject_below: a query whose best score is lower gets `reject_label`. Scores run from 0 to 1.
        cache_queries: keep the queries' vectors in the cache on disk, as the support's are.

    The other arguments are those of `evaluate`.
    """
    check_at_least(1, top_k=top_k)
    if not 0 <= reject_below <= 1:
        raise ValueError(f"{argument('reject_below')} must be from 0 to 1, got {reject_below}")
    queries = as_queries(queries)
    support = as_examples(support, "support")
    labels = sorted({example.label for example in support})
    if reject_below and reject_label in labels:
        raise ValueError(f"{reject_label!r} is a class of the support set; choose another {argument('reject_label')}")
    network = resolve_model(support, checkpoint, encoder, model, shortlist, device, precision).model
    class_of_label = {label: number for number, label in enumerate(labels)}
    classes = torch.tensor([class_of_label[example.label] for example in support])
    cuts = CutTexts()
    with cuts.collecting():
        predictor = Predictor(network, encode_examples(network, support, progress), classes, shortlist)
    k = min(top_k, predictor.support.largest_k)
    if k < top_k:
        warnings.warn(f"{argument('top_k')} is {top_k}, and there are only {k} classes to give", stacklevel=2)
    if shortlist:
        logging.getLogger("fastproto").info(
            f"approximate: the {shortlist} nearest classes are scored; they held the right one for "
            f"{predictor.scale.recall:.1%} of held-out support examples"
        )
    suffixes = ["", *(f"_{rank}" for rank in range(2, k + 1))]

    def cells_of(choices: list[Choice]) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for suffix, choice in zip(suffixes, choices, strict=True):
            cells[f"label{suffix}"] = labels[choice.number]
            cells[f"score{suffix}"] = round(choice.score, 4)
            cells[f"example{suffix}"] = support[choice.shot].as_written() or f"row {choice.shot + 1}"
        if choices[0].score < reject_below:
            cells["label"] = reject_label
        return cells

    def rows() -> Iterator[dict[str, Any]]:
        empty_cells = {name + suffix: None for suffix in suffixes for name in ("label", "score", "example")}
        numbered = enumerate(queries, 1)
        with progress_bar(None, "query", progress) as bar:
            while batch := list(itertools.islice(numbered, _QUERIES_AT_ONCE)):
                examples = [example for _, example in batch if example is not None]
                with storing(cache_queries), cuts.collecting():
                    found = iter(predictor.choices(encode_examples(network, examples), k) if examples else [])
                for row, example in batch:
                    if example is None:
                        yield {"row": row, "text": "", **empty_cells}
                    else:
                        yield {"row": row, "text": example.as_written(), **cells_of(next(found))}
                bar.update(len(batch))
        cuts.report()

    return rows()
