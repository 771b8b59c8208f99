"""Runs a model on many episodes, in batches, and counts its answers."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.devices import chunk_size
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.evaluation.tally import Tally
from fastproto.episodes.none_of_the_above import threshold_for, with_none_first
from fastproto.episodes.sampler import NO_CLASS, EpisodeSampler
from fastproto.models import Model
from fastproto.models.batches import Batch
from fastproto.models.heads.base import ClassGroup
from fastproto.models.search.shortlist import Shortlist
from fastproto.models.through_forward import for_scoring
from fastproto.models.untrained import has_undecided_head
from fastproto.scoring.encoding import RowEncoder, refuse_nan
from fastproto.scoring.head_selection import EPISODES_TO_CHOOSE_BY, choose_head_for_episodes
from fastproto.scoring.progress import progress_bar
from fastproto.settings.evaluation import EvaluationConfig

_NUMBERS_AT_ONCE = 1 << 21  # in a batch of episodes: their encoded sentences, or their attention logits
_NUMBERS_OF_QUERIES = 1 << 24  # of one large episode's queries
_MOST_UNREAD_ANSWERS = 1 << 24  # that a GPU may hold
_QUERIES_FOR_THRESHOLD = 5000


class _Questions(NamedTuple):
    """A batch of B episodes."""

    first_episode: int
    support: Tensor  # (B, N, K), row numbers
    query: Tensor  # (B, Q), row numbers
    classes: Tensor  # (B, N), positions in the sampler's classes
    truth: Tensor  # (B, Q), each query's class, as such a position; none of the above is one past the last


class _Answers(NamedTuple):
    """A batch's answers, on the model's device."""

    peaks: Tensor  # the largest logit of each chunk of queries, which is NaN if any of them is
    best: Tensor  # (B, Q, k), classes within the episode
    best_logits: Tensor  # (B, Q)
    candidates: Tensor | None  # (Q, shortlist), for a batch of one episode


class EpisodeScorer:
    """The size of a batch does not depend on the number of processes, so neither do the results.

    With `truth`, the last rows of `inputs` are the queries, and an episode asks all those whose class it has.
    """

    def __init__(
        self, model: Model, inputs: Batch, sampler: EpisodeSampler, config: EvaluationConfig, truth: Tensor | None
    ) -> None:
        self.model = for_scoring(model)
        self.sampler = sampler
        self.episodes = config.episodes
        self.shortlist = config.shortlist
        self.k = min(config.top_k, self.shortlist or config.top_k) if config.top_k < sampler.way else 1
        self.truth = truth
        self.group = ProcessGroup.of(config.distributed, model.encoder.device)
        self.progress = config.progress and self.group.rank == 0
        self.device = model.encoder.device
        self.shots = sampler.way * sampler.support_size  # of an episode
        if truth is None:
            self.queries = sampler.query_count
        else:
            self.queries = len(truth) * sampler.way // len(sampler.classes)  # on average
        self.encode = RowEncoder(self.model, inputs, self.episodes * (self.shots + self.queries), self.progress)
        if has_undecided_head(model):
            supports = sampler.sample(min(self.episodes, EPISODES_TO_CHOOSE_BY)).support
            self.model = choose_head_for_episodes(model, self.encode, supports[..., : sampler.shot])
        self.na_threshold = config.na_threshold
        if sampler.na_queries and self.na_threshold is None:
            self.na_threshold = self._threshold_for_the_rate()

    def _threshold_for_the_rate(self) -> float:
        """From the first episodes, without their answers. Every process finds the same."""
        size = self._batch_size()
        count = min(self.episodes, math.ceil(_QUERIES_FOR_THRESHOLD / self.queries))
        batches = (self._questions(start, min(size, count - start)) for start in range(0, count, size))
        best_logits = torch.cat([self._answer(questions, 1).best_logits for questions in batches])
        return threshold_for(best_logits, self.sampler.na_queries / self.queries)

    def tally(self) -> Tally:
        """Of all processes. A GPU's answers stay there until the last batch, or until they take much room."""
        group, size = self.group, self._batch_size()
        answers_a_batch = size * max(1, self.queries) * (self.k + (self.shortlist or 0))
        most_unread = 1 if self.device.type == "cpu" else max(1, _MOST_UNREAD_ANSWERS // answers_a_batch)
        tally = Tally(len(self.sampler.classes) + (self.na_threshold is not None))
        unread: list[tuple[_Questions, _Answers]] = []
        with progress_bar(self.episodes, "episode", self.progress) as bar:
            for start in range(group.rank * size, self.episodes, group.size * size):
                questions = self._questions(start, min(size, self.episodes - start))
                if questions.query.numel():
                    unread.append((questions, self._answer(questions, self.k)))
                if len(unread) == most_unread:
                    _read_into(tally, unread, self.na_threshold)
                bar.update(min(group.size * size, self.episodes - start))
        _read_into(tally, unread, self.na_threshold)
        return functools.reduce(Tally.merge, group.gather(tally))

    def _batch_size(self) -> int:
        if self.truth is not None or self.shortlist:
            return 1
        numbers_an_episode = max(
            (self.shots + self.queries) * self.encode.numbers_per_row,
            self.shots * self.queries,
            self.model.numbers_to_prepare(self.encode.features),
        )
        return max(1, chunk_size(_NUMBERS_AT_ONCE, self.device) // numbers_an_episode)

    def _questions(self, start: int, count: int) -> _Questions:
        (support, query, labels), classes = self.sampler.sample_with_classes(count, start)
        if self.truth is None:
            truth = classes.gather(1, labels.clamp(min=0)).masked_fill(labels == NO_CLASS, len(self.sampler.classes))
            return _Questions(start, support, query, classes, truth)
        asked = torch.isin(self.truth, classes).nonzero().T
        first_query_row = self.encode.count - len(self.truth)
        return _Questions(start, support, first_query_row + asked, classes, self.truth[asked])

    def _answer(self, questions: _Questions, k: int) -> _Answers:
        """Queues a batch's work on the device."""

        def encode(rows: Tensor) -> Batch:
            return self.encode(rows.squeeze(0))  # a single episode has no leading dimension, so that a head can prune

        (classes,) = self.model.prepare_groups([ClassGroup(encode(questions.support), None)], self.shortlist)
        size = max(1, chunk_size(_NUMBERS_OF_QUERIES, self.device) // self.encode.numbers_per_row)
        peaks = []
        best = []
        best_logits = []
        candidates = []
        for rows in questions.query.split(size, -1):
            query = self.model.as_query(encode(rows))
            logits, ranked = classes.topk(query, k)
            peaks.append(logits.max())
            best.append(ranked.view(*rows.shape, k))
            best_logits.append(logits[..., 0].view(rows.shape))
            if isinstance(classes, Shortlist):
                candidates.append(classes.candidates(query))
        listed = torch.cat(candidates) if candidates else None
        return _Answers(torch.stack(peaks), torch.cat(best, 1), torch.cat(best_logits, 1), listed)


def _read_into(tally: Tally, unread: list[tuple[_Questions, _Answers]], na_threshold: float | None) -> None:
    """Waits for the answers, counts them, and empties the list."""
    for questions, answers in unread:
        refuse_nan(answers.peaks)
        best = questions.classes.gather(1, answers.best.cpu().flatten(1)).view(answers.best.shape)
        if na_threshold is not None:
            best = with_none_first(best, answers.best_logits.cpu() < na_threshold, tally.classes - 1)
        tally.add(questions.first_episode, questions.truth.numpy(), best.numpy())
        if answers.candidates is not None:
            candidates = questions.classes[0][answers.candidates.cpu()]
            tally.on_shortlist += int((candidates == questions.truth.T).sum())
    unread.clear()
