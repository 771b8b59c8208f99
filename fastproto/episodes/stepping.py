"""One training step: draw episodes, take the loss's gradient, update."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastproto.episodes.inputs import Inputs
from fastproto.episodes.optimizer import LazySGD
from fastproto.episodes.processes import Team
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.models import CNNEncoder, Model

WEIGHT_DECAY = 1e-5


class _Loss(nn.Module):
    """DistributedDataParallel watches `forward` alone."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, *episodes: Any) -> Tensor:
        return self.model.loss(*episodes)[0]


class Stepper:
    """Until `finish`, the word table's gradient is sparse and its unread rows lag behind in decay.

    A `team` shares out each step's episodes. A pretrained encoder that is not frozen learns by AdamW, at
    `encoder_ratio` times the rate.
    """

    def __init__(
        self,
        model: Model,
        sentences: Inputs,
        sampler: EpisodeSampler,
        batch: int,
        max_grad_norm: float,
        team: Team | None = None,
        encoder_ratio: float = 0,
    ) -> None:
        self.model, self.sentences, self.sampler, self.batch = model.train(), sentences, sampler, batch
        self.team, self.encoder_ratio, self.done = team or Team(), encoder_ratio, 0
        encoder = model.encoder
        self.words = encoder.words if isinstance(encoder, CNNEncoder) else None
        tuned = [] if self.words is not None else list(encoder.parameters())
        self.adam = torch.optim.AdamW(tuned) if tuned else None
        table = torch.empty(0, 0) if self.words is None else self.words.weight
        self.optimizer = LazySGD(model, table, WEIGHT_DECAY, max_grad_norm, self.adam)
        if self.words is not None:
            self.words.sparse = self.team.size == 1 or table.is_cpu  # NCCL takes no sparse tensor
        self.loss: nn.Module = _Loss(model)
        if self.team.size > 1:
            self.loss = nn.parallel.DistributedDataParallel(self.loss, find_unused_parameters=bool(tuned))

    def step(self, rate: float) -> float:
        """Returns the loss."""
        device, episodes = self.model.encoder.device, self.sampler.sample(self.batch, self.done * self.batch)
        support, query = self.sentences.select(episodes.support), self.sentences.select(episodes.query)
        rows = torch.empty(0, dtype=torch.long)
        if self.words is not None:
            words = torch.cat([support.words.flatten(), query.words.flatten()])
            rows = torch.zeros(self.words.num_embeddings, dtype=torch.bool).index_fill_(0, words, True).nonzero()[:, 0]
            self.optimizer.catch_up(rows)
        mine = slice(self.team.rank, None, self.team.size)
        labels = episodes.labels[mine].to(device)
        loss = self.loss(support.select(mine).to(device), query.select(mine).to(device), labels) * (
            len(labels) / self.batch
        )
        self.done += 1
        value = sum(self.team.gather(loss.item()))
        if not math.isfinite(value):
            raise ValueError(f"the loss became {value} at step {self.done}; try a lower --learning-rate")
        (loss * self.team.size).backward()  # the processes' gradients are averaged
        for group in self.adam.param_groups if self.adam else []:
            group["lr"] = rate * self.encoder_ratio
        self.optimizer.step(rate, rows)
        return value

    def finish(self) -> None:
        self.optimizer.catch_up()
        if self.words is not None:
            self.words.sparse = False  # most of PyTorch's optimisers refuse sparse gradients
