"""Runs a model on many episodes, in batches, and counts its answers."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.arguments import argument
from fastproto.devices import chunk_size, upload
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.evaluation.tally import Tally
from fastproto.episodes.forms import NO_CLASS, EpisodeBatch
from fastproto.episodes.none_of_the_above import threshold_for, with_none_first
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Model
from fastproto.models.batches import Batch
from fastproto.models.heads.base import ClassGroup
from fastproto.models.search.by_index import IndexedRows
from fastproto.models.search.shortlist import Shortlist
from fastproto.models.search.topk import best_of
from fastproto.models.through_forward import for_scoring
from fastproto.models.transduction import has_independent_queries
from fastproto.models.untrained import Untrained, has_undecided_head
from fastproto.scoring.encoding import RowEncoder, refuse_nan
from fastproto.scoring.head_selection import EPISODES_TO_CHOOSE_BY, choose_head, choose_head_for_episodes
from fastproto.scoring.held_out import Shots
from fastproto.scoring.progress import progress_bar
from fastproto.settings.evaluation import EvaluationConfig

_NUMBERS_AT_ONCE = 1 << 21  # in a batch of episodes: their encoded sentences, or their attention logits
_NUMBERS_OF_QUERIES = 1 << 24  # of one large episode's queries
_PAIRS_BY_INDEX_AT_ONCE = 1 << 25  # of a query and a class
_ROWS_BY_INDEX_AT_ONCE = 1 << 17
_ROWS_DRAWN_AT_ONCE = 1 << 22  # to find episodes with the same number of classes
_MOST_UNREAD_ANSWERS = 1 << 24  # that a GPU may hold
_QUERIES_FOR_THRESHOLD = 5000


class _Answers(NamedTuple):
    """A batch's answers, on the model's device."""

    peaks: Tensor  # the largest logit of each chunk of queries, which is NaN if any of them is
    best: Tensor  # (B, Q, k), classes within the episode
    best_logits: Tensor  # (B, Q)
    candidates: Tensor | None  # (Q, shortlist), for a batch of one episode


class EpisodeScorer:
    """The batches do not depend on the number of processes, so neither do the results.

    Unless the model declares that its queries are independent, it gets all those of an episode at once, and shuffled.
    With `truth`, the last rows of `inputs` are the queries, and an episode asks all those whose class it has.
    """

    def __init__(
        self, model: Model, inputs: Batch, sampler: EpisodeSampler, config: EvaluationConfig, truth: Tensor | None
    ) -> None:
        self.model = for_scoring(model)
        self.sampler = sampler
        self.episodes = config.episodes
        self.shortlist = config.shortlist
        self.k = min(config.top_k, self.shortlist or config.top_k) if config.top_k < sampler.ways[0] else 1
        self.truth = truth
        self.group = ProcessGroup.of(config.distributed, model.encoder.device)
        self.progress = config.progress and self.group.rank == 0
        self.device = model.encoder.device
        self.takes_whole_episodes = not has_independent_queries(self.model)
        if self.shortlist and self.takes_whole_episodes:
            raise ValueError(
                f"{argument('shortlist')} scores each query alone, so the model must declare transductive = False"
            )
        rows_asked_for = self.episodes * sum(self._sizes_at(sampler.way))
        self.encode = RowEncoder(self.model, inputs, rows_asked_for, self.progress)
        if has_undecided_head(model):
            self.model = self._with_best_head(model)
        self.na_threshold = config.na_threshold
        needs_logits = self.shortlist or sampler.na_queries or self.na_threshold is not None
        self.indexed = None
        if self.encode.all_rows is not None and not needs_logits and not self.takes_whole_episodes:
            self.indexed = IndexedRows.of(self.model, self.encode.all_rows, rows_asked_for, sampler.way)
        if sampler.na_queries and self.na_threshold is None:
            self.na_threshold = self._threshold_for_the_rate()

    def _with_best_head(self, model: Untrained) -> Untrained:
        """By the shots of the first episodes, without their descriptions."""
        sampler = self.sampler
        episodes = sampler.sample(min(self.episodes, EPISODES_TO_CHOOSE_BY))
        supports = episodes.support[..., : sampler.shot]
        if not sampler.has_ranges:
            return choose_head_for_episodes(model, self.encode, supports)
        masks = episodes.support_mask[..., : sampler.shot]
        # The classes are numbered anew, since one that has only its description is not among them.
        shots = (
            Shots(self.encode(rows[mask]), mask.nonzero()[:, 0].unique(return_inverse=True)[1])
            for rows, mask in zip(supports, masks, strict=True)
            if mask.any()
        )
        return choose_head(model, shots).model

    def _threshold_for_the_rate(self) -> float:
        """From the first episodes, without their answers. Every process finds the same."""
        sampler = self.sampler
        count = math.ceil(_QUERIES_FOR_THRESHOLD / sampler.query_count_at(sampler.ways[len(sampler.ways) // 2]))
        batches = list(self._batches(min(self.episodes, count)))
        best_logits = torch.cat([self._answer(batch, 1).best_logits.flatten() for batch in batches])
        outsiders = sum(int((batch.labels == NO_CLASS).sum()) for batch in batches)
        return threshold_for(best_logits, outsiders / len(best_logits))

    def tally(self) -> Tally:
        """Of all processes. A GPU's answers stay there until the last batch, or until they take much room."""
        tally = Tally(len(self.sampler.classes) + (self.na_threshold is not None))
        unread: list[tuple[EpisodeBatch, _Answers]] = []
        unread_answers = 0
        with progress_bar(self.episodes, "episode", self.progress) as bar:
            for turn, batch in enumerate(self._batches(self.episodes)):
                if turn % self.group.size == self.group.rank:
                    batch = batch if self.truth is None else self._with_queries(batch, self.truth)
                    if batch.query.numel() and self.indexed is not None:
                        _count_by_index(tally, batch, self.indexed, self.k)
                    elif batch.query.numel():
                        unread.append((batch, self._answer(batch, self.k)))
                        unread_answers += batch.query.numel() * (self.k + (self.shortlist or 0))
                if self.device.type == "cpu" or unread_answers >= _MOST_UNREAD_ANSWERS:
                    _read_into(tally, unread, self.na_threshold)
                    unread_answers = 0
                bar.update(len(batch.numbers))
        _read_into(tally, unread, self.na_threshold)
        return functools.reduce(Tally.merge, self.group.gather(tally))

    def _sizes_at(self, way: int) -> tuple[int, int]:
        """The shots and the queries of an episode of so many classes. With `truth`, the queries are an average."""
        sampler = self.sampler
        queries = sampler.query_count_at(way) if self.truth is None else len(self.truth) * way // len(sampler.classes)
        return way * sampler.support_size, queries

    def _batch_size(self, way: int) -> int:
        if self.truth is not None or self.shortlist:
            return 1
        shots, queries = self._sizes_at(way)
        if self.indexed is not None:
            return max(1, min(_ROWS_BY_INDEX_AT_ONCE // (shots + queries), _PAIRS_BY_INDEX_AT_ONCE // (way * queries)))
        numbers_an_episode = max(
            (shots + queries) * self.encode.numbers_per_row,
            shots * queries,
            self.model.numbers_to_prepare(self.encode.features),
        )
        return max(1, chunk_size(_NUMBERS_AT_ONCE, self.device) // numbers_an_episode)

    def _batches(self, count: int) -> Iterator[EpisodeBatch]:
        """Of the first episodes. So many are drawn at a time that each number of classes can fill a batch."""
        sampler = self.sampler
        sizes = {way: self._batch_size(way) for way in sampler.ways}
        that_fit = _ROWS_DRAWN_AT_ONCE // sum(self._sizes_at(sampler.way))
        at_a_time = max(sizes[sampler.way], min(len(sizes) * max(sizes.values()), that_fit))
        shuffled = self.takes_whole_episodes and self.truth is None
        for start in range(0, count, at_a_time):
            for batch in sampler.batches(min(at_a_time, count - start), start, shuffled=shuffled):
                yield from batch.split(sizes[batch.classes.shape[1]])

    def _with_queries(self, episode: EpisodeBatch, truth: Tensor) -> EpisodeBatch:
        """Gives one episode those of the last rows whose class it has."""
        (classes,) = episode.classes
        label_of_class = torch.full((len(self.sampler.classes),), NO_CLASS)
        label_of_class[classes] = torch.arange(len(classes))
        labels = label_of_class[truth]
        asked = (labels != NO_CLASS).nonzero().T
        if self.takes_whole_episodes:
            rng = np.random.default_rng([self.sampler.seed, int(episode.numbers)]).spawn(1)[0]
            asked = torch.from_numpy(rng.permuted(asked.numpy(), axis=1))
        return episode._replace(query=self.encode.count - len(truth) + asked, labels=labels[asked])

    def _answer(self, batch: EpisodeBatch, k: int) -> _Answers:
        """Queues a batch's work on the device."""

        def encode(rows: Tensor) -> Batch:
            return self.encode(rows.squeeze(0))  # a single episode has no leading dimension, so that a head can prune

        mask = None if batch.support_mask is None else upload(batch.support_mask.squeeze(0), self.device)
        (classes,) = self.model.prepare_groups([ClassGroup(encode(batch.support), mask)], self.shortlist)
        size = max(1, chunk_size(_NUMBERS_OF_QUERIES, self.device) // self.encode.numbers_per_row)
        peaks = []
        best = []
        best_logits = []
        candidates = []
        for rows in [batch.query] if self.takes_whole_episodes else batch.query.split(size, -1):
            query = self.model.as_query(encode(rows))
            logits, ranked = best_of(classes(query), k) if self.takes_whole_episodes else classes.topk(query, k)
            peaks.append(logits.max())
            best.append(ranked.view(*rows.shape, k))
            best_logits.append(logits[..., 0].view(rows.shape))
            if isinstance(classes, Shortlist):
                candidates.append(classes.candidates(query))
        listed = torch.cat(candidates) if candidates else None
        return _Answers(torch.stack(peaks), torch.cat(best, 1), torch.cat(best_logits, 1), listed)


def _count_by_index(tally: Tally, batch: EpisodeBatch, indexed: IndexedRows, k: int) -> None:
    best, is_in_top_k = indexed.answer(batch.support, batch.support_mask, batch.query, batch.labels, k)
    truth, answers = (batch.classes.gather(1, labels).numpy() for labels in (batch.labels, best))
    tally.add_best(batch.numbers.numpy(), truth, answers, is_in_top_k.numpy())


def _read_into(tally: Tally, unread: list[tuple[EpisodeBatch, _Answers]], na_threshold: float | None) -> None:
    """Waits for the answers, counts them, and empties the list. None of the above is the tally's last class."""
    for batch, answers in unread:
        refuse_nan(answers.peaks)
        truth = batch.classes.gather(1, batch.labels.clamp(min=0))
        best = batch.classes.gather(1, answers.best.cpu().flatten(1)).view(answers.best.shape)
        if na_threshold is not None:
            truth = truth.masked_fill(batch.labels == NO_CLASS, tally.classes - 1)
            best = with_none_first(best, answers.best_logits.cpu() < na_threshold, tally.classes - 1)
        tally.add(batch.numbers.numpy(), truth.numpy(), best.numpy())
        if answers.candidates is not None:
            tally.on_shortlist += int((answers.candidates.cpu() == batch.labels.T).sum())
    unread.clear()
