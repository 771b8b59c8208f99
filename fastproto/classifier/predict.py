"""`predict`: fits a classifier, and streams its answers."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fastproto.classifier.answers import AnswerRows
from fastproto.classifier.estimator import FewShotClassifier
from fastproto.data.examples import Examples
from fastproto.data.reading import as_examples, as_queries
from fastproto.models.encoders.cuts import CutTexts
from fastproto.scoring.resolving import Source
from fastproto.settings.evaluation import AnswerConfig


def predict(
    queries: Iterable[Any],
    support: Examples,
    checkpoint: Source | None = None,
    *,
    encoder: str | nn.Module | None = None,
    model: Any = None,
    top_k: int = AnswerConfig.top_k,
    reject_below: float = AnswerConfig.reject_below,
    reject_label: str = AnswerConfig.reject_label,
    shortlist: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    precision: str | None = None,
    cache_queries: bool = False,
    queries_at_once: int = AnswerConfig.queries_at_once,
) -> Iterator[dict[str, Any]]:
    """One row of results for each query, in order, reading a few thousand queries at a time.

    The labels and scores are those of a `FewShotClassifier` that is fitted to `support`. There are no probabilities,
    which would take scoring every class.

    Args:
        queries: texts, examples whose labels are ignored, a DataFrame or a Hugging Face data set. An empty text gets
            a row with no label, as does the None that `read_examples` gives for one.
        top_k: the classes to give; those after the first are in `label_2`, `score_2`, `example_2` and so on.
        reject_below: a query whose best score is lower gets `reject_label`. Scores run from 0 to 1.
        cache_queries: keep the queries' vectors in the cache on disk, as the support's are.
        queries_at_once: 1 answers each query before the next is read.

    The other arguments are those of `evaluate`.
    """
    config = AnswerConfig(top_k, reject_below, reject_label, queries_at_once)
    queries = as_queries(queries)
    support = list(as_examples(support, "support"))
    if not support:
        raise ValueError("support has no examples")
    classifier = FewShotClassifier(
        model, encoder, checkpoint, shortlist, device, precision, cache_queries=cache_queries, progress=progress
    )
    cuts = CutTexts()
    with cuts.collecting():
        classifier.fit(support, [example.label for example in support])
    rows = AnswerRows(classifier, config, ("label", "score", "example"), false_rejects=None)
    prepared = classifier.prepared()
    if shortlist:
        note = f"approximate: the {shortlist} nearest classes are scored"
        if len(support) > len(prepared.labels):
            recall = float(prepared.sample.was_found.float().mean())
            note += f"; they held the right one for {recall:.1%} of held-out support examples"
        logging.getLogger("fastproto").info(note)
    return rows.stream(queries, progress, cuts)
