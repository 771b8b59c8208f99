"""One training step: draw episodes, take the loss's gradient, update."""

import math

import torch

from fastproto.data import Sentences
from fastproto.episodes.optimizer import LazySGD
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import Model

WEIGHT_DECAY = 1e-5


class Stepper:
    """Until `finish`, the word table's gradient is sparse and its unread rows lag behind in decay."""

    def __init__(
        self, model: Model, sentences: Sentences, sampler: EpisodeSampler, batch: int, max_grad_norm: float
    ) -> None:
        self.model, self.sentences, self.sampler, self.batch = model.train(), sentences, sampler, batch
        self.words, self.done = model.encoder.words, 0
        self.words.sparse = True
        self.optimizer = LazySGD(model, self.words.weight, WEIGHT_DECAY, max_grad_norm)

    def step(self, rate: float) -> float:
        """Returns the loss."""
        device, episodes = self.words.weight.device, self.sampler.sample(self.batch, self.done * self.batch)
        support, query = self.sentences.select(episodes.support), self.sentences.select(episodes.query)
        words = torch.cat([support.words.flatten(), query.words.flatten()])
        rows = torch.zeros(self.words.num_embeddings, dtype=torch.bool).index_fill_(0, words, True).nonzero()[:, 0]
        self.optimizer.catch_up(rows)
        loss, _ = self.model.loss(support.to(device), query.to(device), episodes.labels.to(device))
        self.done += 1
        value = loss.item()
        if not math.isfinite(value):
            raise ValueError(f"the loss became {value} at step {self.done}; try a lower --learning-rate")
        loss.backward()
        self.optimizer.step(rate, rows)
        return value

    def finish(self) -> None:
        self.optimizer.catch_up()
        self.words.sparse = False  # most of PyTorch's optimisers refuse sparse gradients
