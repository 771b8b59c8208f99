"""Runs a sampler's episodes on rows that are already tokenized, and makes their report."""

import time

from torch import Tensor

from fastproto.arguments import argument
from fastproto.episodes.evaluation.report import Report, what_ran
from fastproto.episodes.evaluation.scorer import EpisodeScorer
from fastproto.episodes.none_of_the_above import LABEL
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Model
from fastproto.models.batches import Batch, first_tensor
from fastproto.scoring.encoding import evaluating
from fastproto.settings.evaluation import EvaluationConfig


def score(
    model: Model,
    sentences: Batch,
    sampler: EpisodeSampler,
    config: EvaluationConfig,
    truth: Tensor | None = None,
    *,
    trained_classes: int = 0,
    left_out: int = 0,
) -> Report:
    """`evaluate` on tokenized rows. With `truth`, the last rows are the queries, and those are their classes."""
    started = time.perf_counter()
    encoder = model.encoder
    with evaluating(model):
        scorer = EpisodeScorer(model, encoder.placed(sentences), sampler, config, truth)
        tally = scorer.tally()
    if not tally.queries:
        raise ValueError(
            f"no episode had a class with a row to score; raise {argument('way')} or {argument('episodes')}"
        )
    na_share = tally.times_asked(len(sampler.classes)) / tally.queries
    rows = len(first_tensor(sentences)) - sampler.described * len(sampler.classes)
    labels = [*sampler.classes, LABEL] if sampler.na_queries else sampler.classes
    return Report(
        **tally.figures(labels, rows if truth is None else len(truth)),
        **sampler.setting,
        **what_ran(scorer.model, started),
        classes=len(sampler.classes),
        sentences=rows,
        trained_classes=trained_classes,
        left_out=left_out,
        unknown_words=encoder.unknown_share(sentences),
        top_k=scorer.k,
        shortlist=config.shortlist,
        shortlist_recall=tally.on_shortlist / (tally.queries * (1 - na_share)) if config.shortlist else None,
        descriptions=sampler.described,
        dirichlet_capped=sampler.share_capped(config.episodes),
        na_rate=na_share,
        na_threshold=scorer.na_threshold,
    )
