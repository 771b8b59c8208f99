"""Accuracy over many episodes."""

import functools
import time
import warnings
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastproto.backends import backend_for
from fastproto.data.text import PathLike
from fastproto.data.vocabulary import unknown_share
from fastproto.devices import chunk_size
from fastproto.episodes.checkpoint import Checkpoint
from fastproto.episodes.held_out import choose_head
from fastproto.episodes.inputs import Examples, Inputs, RowEncoder, inputs_of, placed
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
_ANSWERS_UNREAD = 1 << 24  # that a GPU may hold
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
    precision: str | None = None,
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
        precision: "bfloat16" runs a pretrained encoder under autocast.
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
    checkpoint = settle(pool, checkpoint, encoder, model, shortlist, device, precision)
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
            run = _Run(
                model.eval(), placed(sentences, model.encoder), sampler, episodes, truth, progress and team.rank == 0
            )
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


class _Ranking(NamedTuple):
    """A batch's answers, on the model's device."""

    peaks: Tensor  # the largest logit of each run of queries, which is NaN if any of them is
    best: Tensor  # (B, Q, k), classes within the episode
    candidates: Tensor | None  # (Q, shortlist), for a batch of one episode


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

    def _rank(self, support: Tensor, query: Tensor, k: int, shortlist: int | None) -> _Ranking:
        """Queues a batch's work on the device."""
        alone = len(support) == 1  # without a leading dimension, a head can prune
        (classes,) = self.model.prepare_groups([(self.encode(support[0] if alone else support), None)], shortlist)
        size = max(1, chunk_size(_NUMBERS_OF_QUERIES, self.model.encoder.device) // self.encode.numbers)
        peaks, best, candidates = [], [], []
        for rows in query.split(size, -1):
            asked = self.model.as_query(self.encode(rows[0] if alone else rows))
            logits, ranked = classes.topk(asked, k)
            peaks.append(logits.max())
            best.append(ranked.view(*rows.shape, k))
            if isinstance(classes, Shortlist):
                candidates.append(classes.candidates(asked))
        return _Ranking(torch.stack(peaks), torch.cat(best, 1), torch.cat(candidates) if candidates else None)

    def tally(self, k: int, shortlist: int | None, team: Team) -> Tally:
        """A GPU's answers stay there until the last batch, or until they take much room."""
        device = self.model.encoder.device
        numbers = max(
            (self.shots + self.queries) * self.encode.numbers, self.shots * self.queries, self.model.workspace
        )
        size = max(1, chunk_size(_NUMBERS_AT_ONCE, device) // numbers) if self.truth is None and not shortlist else 1
        answers_a_batch = size * max(1, self.queries) * (k + (shortlist or 0))
        most_unread = 1 if device.type == "cpu" else max(1, _ANSWERS_UNREAD // answers_a_batch)
        tally = Tally(len(self.sampler.classes))
        unread: list[tuple[int, Tensor, Tensor, _Ranking]] = []
        with progress_bar(self.episodes, "episode", self.progress) as bar:
            for start in range(team.rank * size, self.episodes, team.size * size):
                support, query, classes, truth = self._batch(start, min(size, self.episodes - start))
                if query.numel():
                    unread.append((start, classes, truth, self._rank(support, query, k, shortlist)))
                if len(unread) == most_unread:
                    _read_into(tally, unread)
                bar.update(min(team.size * size, self.episodes - start))
        _read_into(tally, unread)
        return tally


def _read_into(tally: Tally, unread: list[tuple[int, Tensor, Tensor, _Ranking]]) -> None:
    """Empties the list, whose batches each have their first episode, classes, queries' classes, and ranking."""
    for start, classes, truth, ranking in unread:
        refuse_nan(ranking.peaks)
        best = classes.gather(1, ranking.best.cpu().flatten(1)).view(ranking.best.shape)
        listed = 0 if ranking.candidates is None else int((classes[0][ranking.candidates.cpu()] == truth.T).sum())
        tally.add(start, truth.numpy(), best.numpy(), listed)
    unread.clear()
