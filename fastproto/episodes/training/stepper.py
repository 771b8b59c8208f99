"""One training step: draw episodes, take the loss's gradient, clip it, and update."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fastproto.checkpoint.structure import is_fastprotos
from fastproto.devices import upload
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.forms import EpisodeBatch
from fastproto.episodes.none_of_the_above import ranking_loss
from fastproto.episodes.sampler import EpisodeSampler
from fastproto.episodes.training.optim import LazySGD
from fastproto.episodes.training.optimizers import make_optimizers, make_schedule
from fastproto.models import Model
from fastproto.models.batches import Batch, select_rows
from fastproto.models.transduction import has_independent_queries
from fastproto.settings.training import TrainingConfig
from fastproto.torch_internals import scale_each, sparse_entries


class _Part(NamedTuple):
    """Those of a process's episodes that have the same number of classes."""

    arguments: tuple[Any, ...]  # of `Model.loss`
    na_queries: int  # of each episode
    weight: float  # their share of the step's episodes


class _Loss(nn.Module):
    """DistributedDataParallel watches `forward` alone."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, parts: list[_Part]) -> Tensor:
        return functools.reduce(torch.add, map(self._of_part, parts))

    def _of_part(self, part: _Part) -> Tensor:
        loss, logits = self.model.loss(*part.arguments)
        if part.na_queries:
            _, _, labels, *_ = part.arguments
            loss = loss + ranking_loss(self.model.logit_scale * logits, labels, part.na_queries)
        return loss if part.weight == 1 else part.weight * loss


class Stepper:
    """The processes of `group` share out each step's episodes. A model gets each of them whole.

    On the CPU, with the default optimiser, the word table's gradient is sparse and its unread rows lag behind in decay,
    until `finish` is called. On other devices the gradient is dense, so that every step has the same shapes.
    """

    def __init__(
        self,
        model: Model,
        inputs: Batch,
        sampler: EpisodeSampler,
        config: TrainingConfig,
        group: ProcessGroup | None = None,
    ) -> None:
        self.model = model.train()
        self.inputs = inputs
        self.sampler = sampler
        self.shuffles = not has_independent_queries(model)
        self.group = group or ProcessGroup()
        self.max_grad_norm = config.max_grad_norm
        self.batch = config.batch or max(model.recipe.batch, self.group.size)
        self.optimizers = make_optimizers(model, config)
        self.steps = (config.steps or model.recipe.steps) if self.optimizers else 0
        self.done = 0
        self.schedules = [make_schedule(optimizer, model, config, self.steps) for optimizer in self.optimizers]
        self.parameters = [x for x in model.parameters() if x.requires_grad]
        self.lazy_sgd = next((x for x in self.optimizers if isinstance(x, LazySGD) and x.table is not None), None)
        self.words: nn.Embedding | None = None  # the table, if its rows lag behind
        if self.lazy_sgd is not None:
            words = model.encoder.word_table()
            if words is None or words.weight is not self.lazy_sgd.table:
                raise ValueError("the table of a LazySGD must be the weight of the encoder's word_table()")
            words.sparse = words.weight.is_cpu
            self.words = words if words.sparse else None
        self.loss = self._shared_loss() if self.group.size > 1 and self.steps else _Loss(model)

    def _shared_loss(self) -> nn.Module:
        model = self.model
        parts = [model, model.encoder, getattr(model, "head", model)]
        uses_all_parameters = all(is_fastprotos(type(x)) for x in parts) and model.encoder.takes_leading_dimensions
        may_skip_some = bool(model.encoder.pretrained_parameters()) or not uses_all_parameters
        # `step` averages the table's sparse gradient itself. DDP leaves out what is frozen now.
        if self.words is not None:
            self.words.requires_grad_(False)
        loss = nn.parallel.DistributedDataParallel(_Loss(model), find_unused_parameters=may_skip_some)
        if self.words is not None:
            self.words.requires_grad_(True)
        return loss

    def step(self) -> Tensor:
        """Returns this process's share of the loss. It stays on the device, so nothing here waits for a GPU."""
        self._clear_gradients()
        batches = self.sampler.batches(self.batch, self.done * self.batch, shuffled=self.shuffles)
        rows = self._catch_up_words(batches)
        share = self.loss([self._part(batch) for batch in self._own_episodes(batches)])
        # The processes' gradients are averaged.
        (share if self.group.size == 1 else share * self.group.size).backward()
        self.done += 1

        if rows is not None:
            self._sum_word_gradient(rows)
        if self.max_grad_norm:
            self._clip_gradients()
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            if not isinstance(schedule, ReduceLROnPlateau):
                schedule.step()
        return share.detach()

    def _own_episodes(self, batches: list[EpisodeBatch]) -> Iterator[EpisodeBatch]:
        """The processes take the episodes in turn."""
        turn = self.group.rank
        for batch in batches:
            if turn < len(batch.numbers):
                yield batch.select(slice(turn, None, self.group.size))
            turn = (turn - len(batch.numbers)) % self.group.size

    def _part(self, batch: EpisodeBatch) -> _Part:
        encoder = self.model.encoder
        inputs = [encoder.placed(select_rows(self.inputs, rows)) for rows in (batch.support, batch.query)]
        inputs += [upload(x, encoder.device) for x in (batch.labels, batch.support_mask) if x is not None]
        episodes, way = batch.classes.shape
        return _Part(tuple(inputs), batch.query.shape[1] - way * self.sampler.queries, episodes / self.batch)

    def _catch_up_words(self, batches: list[EpisodeBatch]) -> Tensor | None:
        """Returns the rows of the word table that any process will read, in ascending order."""
        if self.lazy_sgd is None or self.words is None:
            return None
        is_read = torch.zeros(self.words.num_embeddings, dtype=torch.bool)
        sentences = torch.cat([x.flatten() for batch in batches for x in (batch.support, batch.query)])
        is_read.index_fill_(0, select_rows(self.inputs.words, sentences).flatten(), True)
        (rows,) = is_read.nonzero().unbind(1)
        self.lazy_sgd.catch_up(rows)
        return rows

    def _sum_word_gradient(self, rows: Tensor) -> None:
        """Leaves one entry for each of `rows`, averaged over the processes. The order of each sum is fixed."""
        assert self.words is not None
        table = self.words.weight
        if table.grad is None:
            return
        if not table.grad.is_sparse:  # the model is compiled
            self.group.average(table.grad)
            return
        (words,), entries = sparse_entries(table.grad)
        words, order = words.sort(stable=True)
        sums = nn.functional.embedding_bag(order, entries, torch.searchsorted(words, rows), mode="sum")
        table.grad = torch.sparse_coo_tensor(
            rows.unsqueeze(0), self.group.average(sums), table.shape, is_coalesced=True, check_invariants=False
        )

    def _clip_gradients(self) -> None:
        """Unlike PyTorch's clipping, this takes sparse gradients too."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                if not parameter.grad.is_coalesced():
                    parameter.grad = parameter.grad.coalesce()
                gradients.append(parameter.grad.values())
            elif parameter.grad is not None:
                gradients.append(parameter.grad)
        scale = (self.max_grad_norm / nn.utils.get_total_norm(gradients)).clamp(max=1)
        scale_each(gradients, scale)

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def report_to_schedules(self, loss: float, accuracy: float | None) -> None:
        """`ReduceLROnPlateau` watches the validation accuracy in the mode "max", and else the training loss."""
        for schedule in self.schedules:
            if isinstance(schedule, ReduceLROnPlateau):
                schedule.step(accuracy if schedule.mode == "max" and accuracy is not None else loss)

    @contextmanager
    def up_to_date(self) -> Iterator[None]:
        """Inside, the model has the weights that plain SGD would have given it."""
        with nullcontext() if self.lazy_sgd is None or self.words is None else self.lazy_sgd.caught_up():
            yield

    def adopt_loaded_state(self) -> None:
        """A run that was saved on the CPU has rows that lag behind, and a dense step expects none."""
        if self.lazy_sgd is not None and self.words is None:
            self.lazy_sgd.catch_up()

    def finish(self) -> None:
        """Leaves an ordinary model."""
        self._clear_gradients()
        if self.lazy_sgd is not None and self.words is not None:
            self.lazy_sgd.catch_up()
            self.words.sparse = False  # most of PyTorch's optimisers refuse sparse gradients
