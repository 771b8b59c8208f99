"""`predict`: fits a classifier, and streams its answers."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fastproto.classifier.answers import AnswerRows
from fastproto.classifier.estimator import FewShotClassifier
from fastproto.classifier.inputs import ReadExamples, read_table
from fastproto.classifier.rejection import Aims
from fastproto.data.examples import Examples
from fastproto.data.formats import frames
from fastproto.data.reading import as_examples, as_queries
from fastproto.models.encoders.cuts import CutTexts
from fastproto.scoring.intervals import format_interval, wilson_interval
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
    keep_texts: bool = False,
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
        keep_texts: `example` quotes the example's text, instead of giving its row.

    The other arguments are those of `evaluate`.
    """
    config = AnswerConfig(top_k, reject_below, reject_label, queries_at_once)
    if not isinstance(support, ReadExamples):
        is_table = frames.is_table(support)
        support = read_table(support) if is_table else ReadExamples(as_examples(support, "support"))
    queries = as_queries(queries, support.columns)
    if not support:
        raise ValueError("support has no examples")
    classifier = FewShotClassifier(
        model,
        encoder,
        checkpoint,
        shortlist,
        device,
        precision,
        cache_queries=cache_queries,
        progress=progress,
        keep_texts=keep_texts,
    )
    cuts = CutTexts()
    with cuts.collecting():
        classifier.fit(support, [example.label for example in support])
    rows = AnswerRows(classifier.snapshot(), config, ("label", "score", "example"), Aims(), cache_queries)
    prepared = classifier.prepared()
    if shortlist:
        note = f"approximate: the {shortlist} nearest classes are scored"
        if prepared.shots.folds(1):
            found, count = int(prepared.sample.was_found.sum()), len(prepared.sample.was_found)
            note += f"; they held the right one for {found / count:.1%} of {count} held-out support examples"
            note += f" ({format_interval(*wilson_interval(found, count))})"
        logging.getLogger("fastproto").info(note)
    return rows.stream(queries, progress, cuts)
