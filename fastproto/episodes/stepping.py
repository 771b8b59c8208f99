"""One training step: draw episodes, take the loss's gradient, update."""

from typing import Any

import torch
from torch import Tensor, nn

from fastproto.devices import upload
from fastproto.episodes.checkpoint import storable
from fastproto.episodes.inputs import Inputs, placed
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
        self.optimizer = LazySGD(model, table, WEIGHT_DECAY, max_grad_norm, self.adam, self.team)
        if self.words is not None:
            self.words.sparse = True
        self.loss: nn.Module = _Loss(model)
        if self.team.size > 1:
            # NCCL takes no sparse tensor, so the optimiser shares the table's gradient. DDP skips what is frozen now.
            is_learnt = table.requires_grad
            table.requires_grad_(False)
            self.loss = nn.parallel.DistributedDataParallel(self.loss, find_unused_parameters=bool(tuned))
            table.requires_grad_(is_learnt)

    def step(self, rate: float) -> Tensor:
        """Returns this process's share of the loss. It stays on the device, so nothing here waits for a GPU."""
        encoder = self.model.encoder
        episodes = self.sampler.sample(self.batch, self.done * self.batch)
        support, query = self.sentences.select(episodes.support), self.sentences.select(episodes.query)
        rows = torch.empty(0, dtype=torch.long)
        if self.words is not None:
            words = torch.cat([support.words.flatten(), query.words.flatten()])
            rows = torch.zeros(self.words.num_embeddings, dtype=torch.bool).index_fill_(0, words, True).nonzero()[:, 0]
            self.optimizer.catch_up(rows)
        mine = slice(self.team.rank, None, self.team.size)
        labels = upload(episodes.labels[mine], encoder.device)
        mean_loss = self.loss(placed(support.select(mine), encoder), placed(query.select(mine), encoder), labels)
        share = mean_loss * (len(labels) / self.batch)
        self.done += 1
        (share * self.team.size).backward()  # the processes' gradients are averaged
        for group in self.adam.param_groups if self.adam else []:
            group["lr"] = rate * self.encoder_ratio
        self.optimizer.step(rate, rows)
        return share.detach()

    def state(self) -> dict[str, Tensor]:
        """All that later steps depend on, to the last bit. Every process of the team must call it."""
        device = self.model.encoder.device
        random = {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            random["device"] = torch.get_device_module(device).get_rng_state(device)
        state = {f"random.{rank}.{x}": its[x] for rank, its in enumerate(self.team.gather(random)) for x in its}
        state |= {f"model.{name}": x for name, x in self.model.state_dict().items()}
        for number, moments in self.adam.state_dict()["state"].items() if self.adam else []:
            state |= {f"adam.{number}.{name}": x for name, x in moments.items()}
        decay = torch.tensor(self.optimizer.decay, dtype=torch.float64)
        return storable(state | {"done": torch.tensor(self.done), "decay": decay, "applied": self.optimizer.applied})

    def load_state(self, state: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): x.clone() for name, x in state.items() if name.startswith(prefix)}

        self.model.load_state_dict(under("model."))
        self.done, self.optimizer.decay = int(state["done"]), float(state["decay"])
        self.optimizer.applied.copy_(state["applied"])
        if self.adam:
            moments: dict[int, dict[str, Tensor]] = {}
            for name, x in under("adam.").items():
                moments.setdefault(int(name.partition(".")[0]), {})[name.partition(".")[2]] = x
            self.adam.load_state_dict(self.adam.state_dict() | {"state": moments})
        random, device = under(f"random.{self.team.rank}."), self.model.encoder.device
        torch.set_rng_state(random["cpu"])
        if device.type != "cpu" and "device" in random:
            torch.get_device_module(device).set_rng_state(random["device"], device)

    def finish(self) -> None:
        self.optimizer.catch_up()
        if self.words is not None:
            self.words.sparse = False  # most of PyTorch's optimisers refuse sparse gradients
