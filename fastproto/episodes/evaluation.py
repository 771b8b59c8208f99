"""Accuracy over many episodes."""

import functools
import time
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from fastproto.backends import backend_for
from fastproto.data.text import PathLike
from fastproto.data.vocabulary import unknown_share
from fastproto.episodes.checkpoint import Checkpoint
from fastproto.episodes.held_out import choose_head
from fastproto.episodes.inputs import Examples, Inputs, RowEncoder, inputs_of
from fastproto.episodes.loading import settle
from fastproto.episodes.options import at_least, progress_bar, refuse_nan
from fastproto.episodes.processes import Team
from fastproto.episodes.report import Report, Tally
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Model
from fastproto.models.shortlist import Shortlist
from fastproto.models.untrained import Untrained

_NUMBERS_AT_ONCE = 1 << 21  # in a batch of episodes: their encoded sentences, or their attention logits
_NUMBERS_OF_QUERIES = 1 << 24  # of one large episode's queries
_EPISODES_TO_CHOOSE_BY = 20


def evaluate(
    examples: Examples,
    checkpoint: Checkpoint | PathLike | None = None,
    *,
    way: int | Literal["all"] = 5,
    shot: int = 5,
    queries: int = 5,
    episodes: int = 10_000,
    noise: float = 0.0,
    seed: int = 0,
    drop_small_classes: bool = False,
    device: torch.device | str | None = None,
    progress: bool = False,
    support: Examples | None = None,
    encoder: str | None = None,
    model: str | None = None,
    top_k: int = 5,
    shortlist: int | None = None,
    distributed: bool = False,
) -> Report:
    """Scores a checkpoint, or its folder, or a head that needs no training, on episodes from `EpisodeSampler`.

    Args:
        device: the model is moved there.
        support: draw the shots from these, and score every one of `examples` whose class is in the episode.
        encoder: a Hugging Face model or its folder; without a checkpoint, all-MiniLM-L6-v2 by default.
        model: a head that needs no training. Without a checkpoint, the default is the best by leave-one-out.
        top_k: also report how often the class is among this many, if there are more classes than that.
        shortlist: for MLMAN, score only this many nearest classes, which is approximate.
        distributed: share the episodes among the processes of PyTorch's default group, which all get the report.
    """
    at_least(1, episodes=episodes, queries=queries, top_k=top_k)
    pool = examples if support is None else support
    sampler = EpisodeSampler(
        [e.label for e in pool], way, shot, queries, noise, seed, drop_small_classes, shots_only=support is not None
    )
    truth = None
    if support is not None:
        examples = _answerable(examples, support, sampler)
        number = {label: i for i, label in enumerate(sampler.classes)}
        truth = torch.tensor([number[example.label] for example in examples])
    checkpoint = settle(pool, checkpoint, encoder, model, shortlist, device)
    seen = set(sampler.classes) & set(checkpoint.training.get("classes", []))
    if seen:
        warnings.warn(f"the model was trained on {len(seen)} of these {len(sampler.classes)} classes", stacklevel=2)
    rows = pool if support is None else [*support, *examples]
    inputs, unknown = inputs_of(rows, checkpoint.model.encoder, checkpoint.vocabulary)
    return score(
        checkpoint.model,
        inputs,
        sampler,
        episodes,
        progress,
        truth=truth,
        top_k=top_k,
        shortlist=shortlist,
        team=Team.of(distributed),
        unknown=unknown,
    )


def _answerable(examples: Examples, support: Examples, sampler: EpisodeSampler) -> Examples:
    known, usable = {example.label for example in support}, set(sampler.classes)
    strangers = [example.label for example in examples if example.label not in known]
    if strangers:
        raise ValueError(
            f"{len(strangers)} rows have labels that the support set lacks, such as {strangers[0]!r}; "
            "--exclude-classes leaves them out"
        )
    kept = [example for example in examples if example.label in usable]
    if not kept:
        raise ValueError("no row is of a class that has enough shots")
    if len(kept) < len(examples):
        warnings.warn(f"left out {len(examples) - len(kept)} rows, of the classes with too few shots", stacklevel=3)
    return kept


def score(
    model: Model,
    sentences: Inputs,
    sampler: EpisodeSampler,
    episodes: int,
    progress: bool = False,
    *,
    truth: Tensor | None = None,
    top_k: int = 1,
    shortlist: int | None = None,
    team: Team | None = None,
    unknown: float | None = None,
) -> Report:
    """With `truth`, the last rows of `sentences` are the queries, and those are their classes."""
    started, device, was_training, team = time.perf_counter(), model.encoder.device, model.training, team or Team()
    backend, k = backend_for(device), min(top_k, shortlist or top_k) if top_k < sampler.way else 1
    try:
        with torch.no_grad():
            run = _Run(model.eval(), sentences.to(device), sampler, episodes, truth, progress and team.rank == 0)
            tally = functools.reduce(Tally.merge, team.gather(run.tally(k, shortlist, team)))
    finally:
        model.train(was_training)
    if not tally.episodes:
        raise ValueError("no episode had a class with a row to score; raise --way or --episodes")
    if unknown is None:
        unknown = unknown_share(sentences) if model.encoder.kind == "cnn" else 0
    return Report(
        **tally.figures(sampler.classes),
        episodes=len(tally.episodes),
        **{name: getattr(sampler, name) for name in ("way", "shot", "queries", "noise", "seed")},
        model=run.model.name,
        backend=backend,
        device=str(device),
        classes=len(sampler.classes),
        sentences=len(sentences[0]),
        unknown_words=unknown,
        seconds=time.perf_counter() - started,
        encoder=getattr(model.encoder, "name", model.encoder.kind),
        top_k=k,
        shortlist=shortlist,
        shortlist_recall=tally.listed / tally.queries if shortlist else None,
    )


class _Run:
    """Episodes go in batches whose size does not depend on the number of processes, so neither do the results."""

    def __init__(
        self, model: Model, inputs: Inputs, sampler: EpisodeSampler, episodes: int, truth: Tensor | None, progress: bool
    ) -> None:
        self.model, self.sampler, self.episodes, self.truth, self.progress = model, sampler, episodes, truth, progress
        self.count, self.shots = len(inputs[0]), sampler.way * sampler.shot
        self.queries = (
            sampler.way * sampler.queries if truth is None else len(truth) * sampler.way // len(sampler.classes)
        )
        with progress_bar(self.count, "text", progress and model.encoder.kind == "pretrained") as bar:
            self.encode = RowEncoder(model, inputs, episodes * (self.shots + self.queries), bar.update)
        if isinstance(model, Untrained) and model.is_open:
            classes = torch.arange(sampler.way, device=model.encoder.device).repeat_interleave(sampler.shot)
            shots = (sampler.sample(1, i).support.flatten() for i in range(min(episodes, _EPISODES_TO_CHOOSE_BY)))
            self.model = choose_head(model, ((self.encode(rows)[0], classes) for rows in shots))

    def _batch(self, start: int, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The rows of the shots (B, N, K) and of the queries (B, Q), the classes (B, N), and the queries' classes."""
        (support, query, labels), classes = self.sampler.sample_with_classes(count, start)
        if self.truth is None:
            return support, query, classes, classes.gather(1, labels)
        asked = torch.isin(self.truth, classes).nonzero().T
        return support, asked + self.count - len(self.truth), classes, self.truth[asked]

    def _ranked(self, support: Tensor, query: Tensor, k: int, shortlist: int | None) -> Iterator[tuple[Tensor, Any]]:
        """For runs of the queries: their best classes, and their shortlists."""
        alone = len(support) == 1  # without a leading dimension, a head can prune
        (classes,) = self.model.prepare_groups([(self.encode(support[0] if alone else support), None)], shortlist)
        for rows in query.split(max(1, _NUMBERS_OF_QUERIES // self.encode.numbers), -1):
            asked = self.model.as_query(self.encode(rows[0] if alone else rows))
            logits, ranked = classes.topk(asked, k)
            refuse_nan(logits)
            listed = classes.candidates(asked).cpu()[None] if isinstance(classes, Shortlist) else None
            yield ranked.view(*rows.shape, k).cpu(), listed

    def tally(self, k: int, shortlist: int | None, team: Team) -> Tally:
        numbers = max(
            (self.shots + self.queries) * self.encode.numbers, self.shots * self.queries, self.model.workspace
        )
        size = max(1, _NUMBERS_AT_ONCE // numbers) if self.truth is None and not shortlist else 1
        tally = Tally(len(self.sampler.classes))
        with progress_bar(self.episodes, "episode", self.progress) as bar:
            for start in range(team.rank * size, self.episodes, team.size * size):
                support, query, classes, truth = self._batch(start, min(size, self.episodes - start))
                if query.numel():
                    ranked, lists = zip(*self._ranked(support, query, k, shortlist), strict=True)
                    listed = int((classes[0][torch.cat(lists, 1)] == truth[..., None]).sum()) if shortlist else 0
                    best = classes.gather(1, torch.cat(ranked, 1).flatten(1)).view(*truth.shape, k)
                    tally.add(start, truth.numpy(), best.numpy(), listed)
                bar.update(min(team.size * size, self.episodes - start))
        return tally
