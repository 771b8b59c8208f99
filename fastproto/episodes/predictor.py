"""Classifies queries by a support set of labelled examples."""

import functools
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto.data.text import PathLike
from fastproto.episodes.checkpoint import Checkpoint
from fastproto.episodes.grouped import Grouped
from fastproto.episodes.held_out import Scale, choose_head, measure_scale
from fastproto.episodes.inputs import Examples, encode_all, inputs_of, placed
from fastproto.episodes.loading import settle
from fastproto.episodes.options import at_least, progress_bar, refuse_nan
from fastproto.models import MLMAN
from fastproto.models.model import Encoded
from fastproto.models.untrained import Untrained

_QUERIES_AT_ONCE = 2048


def encode(checkpoint: Checkpoint, examples: Examples, progress: bool = False) -> Encoded:
    model = checkpoint.model.eval()
    inputs, _ = inputs_of(examples, model.encoder, checkpoint.vocabulary)
    with progress_bar(len(examples), "text", progress and model.encoder.kind == "pretrained") as bar:
        return encode_all(model, placed(inputs, model.encoder), bar.update)


class Predictor:
    """Holds the encoded support, whose rows have the `classes` 0 to N − 1. Choosing and preparing are done once."""

    @torch.no_grad()
    def __init__(self, checkpoint: Checkpoint, encoded: Encoded, classes: Tensor, shortlist: int | None = None) -> None:
        self.encoded, self.classes, self.shortlist = encoded, classes.to(encoded[0].device), shortlist
        self.model = checkpoint.model
        if isinstance(self.model, Untrained) and self.model.is_open:
            self.model = choose_head(self.model, [(encoded[0], self.classes)])
        self.support = Grouped(
            self.model, encoded, torch.arange(len(classes)).to(self.classes), self.classes, shortlist
        )

    @functools.cached_property
    @torch.no_grad()
    def scale(self) -> Scale:
        enough = 100 if isinstance(self.model, MLMAN) else 1000
        return measure_scale(self.model, self.encoded, self.classes, self.shortlist, enough)

    @torch.no_grad()
    def topk(self, query: Encoded, k: int) -> tuple[Tensor, Tensor]:
        logits, classes = self.support.topk(query, k)
        refuse_nan(logits)
        return logits, classes

    @torch.no_grad()
    def probabilities(self, query: Encoded) -> Tensor:
        parts = zip(*(x.split(max(1, (1 << 20) // self.support.count)) for x in query), strict=True)
        return torch.cat([(self.support.logits(part).double() * self.scale.sharpness).softmax(-1) for part in parts])


def text_of(example: Any) -> str:
    return example.text or " ".join(getattr(example, "tokens", ()))


def predict(
    queries: Iterable[Any],
    support: Examples,
    checkpoint: Checkpoint | PathLike | None = None,
    *,
    encoder: str | None = None,
    model: str | None = None,
    top_k: int = 1,
    reject_below: float = 0.0,
    reject_label: str = "none of these",
    shortlist: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    precision: str | None = None,
) -> Iterator[dict[str, Any]]:
    """One row of results for each query, in order, reading a few thousand queries at a time.

    Args:
        queries: examples, whose labels are ignored. A None, for an empty text, gets a row with no label.
        top_k: the classes to give; those after the first are in `label_2`, `score_2`, `example_2` and so on.
        reject_below: a query whose best score is lower gets `reject_label`. Scores run from 0 to 1.
        precision: "bfloat16" runs a pretrained encoder under autocast.
    """
    at_least(1, top_k=top_k)
    if not 0 <= reject_below <= 1:
        raise ValueError(f"reject_below must be from 0 to 1, got {reject_below}")
    labels = sorted({example.label for example in support})
    if reject_below and reject_label in labels:
        raise ValueError(f"{reject_label!r} is a class of the support set; choose another --reject-label")
    checkpoint = settle(support, checkpoint, encoder, model, shortlist, device, precision)
    number = {label: i for i, label in enumerate(labels)}
    classes = torch.tensor([number[example.label] for example in support])
    predictor = Predictor(checkpoint, encode(checkpoint, support, progress), classes, shortlist)
    if top_k > predictor.support.most:
        warnings.warn(f"--top-k is {top_k}, and there are only {predictor.support.most} classes to give", stacklevel=2)
    k = min(top_k, predictor.support.most)
    if shortlist:
        logging.getLogger("fastproto").info(
            f"approximate: the {shortlist} nearest classes are scored; they held the right one for "
            f"{predictor.scale.recall:.1%} of held-out support examples"
        )
    names = [name + (f"_{rank + 1}" if rank else "") for rank in range(k) for name in ("label", "score", "example")]

    @torch.no_grad()
    def answers(batch: Sequence[Any]) -> Iterator[list[Any]]:
        query = encode(checkpoint, batch)
        logits, found = predictor.topk(query, k)
        shots = torch.stack([predictor.support.explain(query, column)[1] for column in found.T], 1)
        for ranked in zip(found.tolist(), predictor.scale.scores(logits).tolist(), shots.tolist(), strict=True):
            cells = [
                cell
                for n, score, shot in zip(*ranked, strict=True)
                for cell in (labels[n], round(score, 4), text_of(support[shot]) or f"row {shot + 1}")
            ]
            yield [reject_label, *cells[1:]] if ranked[1][0] < reject_below else cells

    def rows() -> Iterator[dict[str, Any]]:
        numbered = enumerate(queries, 1)
        with progress_bar(None, "query", progress) as bar:
            while batch := list(itertools.islice(numbered, _QUERIES_AT_ONCE)):
                found = answers([example for _, example in batch if example is not None])
                for row, example in batch:
                    text, cells = ("", [None] * len(names)) if example is None else (text_of(example), next(found))
                    yield {"row": row, "text": text, **dict(zip(names, cells, strict=True))}
                bar.update(len(batch))

    return rows()
