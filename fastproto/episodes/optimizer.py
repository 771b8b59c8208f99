"""SGD with weight decay, at a cost that does not grow with the vocabulary."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastproto.devices import upload
from fastproto.episodes.processes import Team


class LazySGD:
    """Gives the weights of `torch.optim.SGD`, within rounding.

    A step reads a few thousand rows of the word table, and all that happens to the others is decay. So each row's
    decay is put off until `catch_up` is called for it. The table's gradient should be sparse.

    A gradient whose norm exceeds `max_norm` is scaled down to it, unless that is 0. The parameters of `others`,
    a PyTorch optimiser, count toward that norm and are left to it. A `team` averages the table's gradient, by
    sending the rows that the step read.
    """

    def __init__(
        self,
        model: nn.Module,
        table: Tensor,
        weight_decay: float,
        max_norm: float = 0,
        others: Any = None,
        team: Team | None = None,
    ) -> None:
        self.table, self.weight_decay, self.max_norm = table, weight_decay, max_norm
        self.others, self.team = others, team or Team()
        self.theirs = [p for group in others.param_groups for p in group["params"]] if others else []
        self.dense = [p for p in model.parameters() if not any(p is x for x in (table, *self.theirs))]
        self.decay = 0.0  # the logarithm of all the decay so far
        self.applied = torch.zeros(len(table), dtype=torch.float64)  # and how much of it each row has had

    @torch.no_grad()
    def catch_up(self, rows: Tensor | None = None) -> None:
        """Brings these rows (distinct, on the CPU; all by default) up to date. Call it before they are read."""
        if not self.table.requires_grad:
            return
        if rows is None:
            self.table.mul_(self._owed(self.applied))
            self.applied.fill_(self.decay)
        else:
            index = upload(rows, self.table.device)
            self.table.index_copy_(0, index, self.table.index_select(0, index).mul_(self._owed(self.applied[rows])))
            self.applied.index_fill_(0, rows, self.decay)

    def _owed(self, applied: Tensor) -> Tensor:
        factors = (self.decay - applied).exp().to(self.table.dtype)
        return upload(factors, self.table.device).unsqueeze(1)

    @contextmanager
    def caught_up(self) -> Iterator[None]:
        """All rows are up to date inside. Afterwards they are as before, so a look does not change the rounding."""
        table, applied = self.table.detach().clone(), self.applied.clone()
        self.catch_up()
        yield
        self.table.detach().copy_(table)
        self.applied = applied

    @torch.no_grad()
    def step(self, rate: float, rows: Tensor) -> None:
        """Applies and clears the gradients. `rows` are those of the table that any process read, in order."""
        dense = [(p, p.grad) for p in self.dense if p.grad is not None]
        index = upload(rows, self.table.device)
        of_rows = None if self.table.grad is None else self.team.average(_summed_rows(self.table.grad, index))
        if self.max_norm:
            gradients = [grad for _, grad in dense] + ([] if of_rows is None else [of_rows])
            gradients += [p.grad for p in self.theirs if p.grad is not None]
            scale = (self.max_norm / nn.utils.get_total_norm(gradients)).clamp(max=1)
            for grad in gradients:
                grad.mul_(scale)
        for parameter, grad in dense:
            parameter.sub_(grad.add(parameter, alpha=self.weight_decay), alpha=rate)
            parameter.grad = None
        if self.others:
            self.others.step()
            self.others.zero_grad()
        if of_rows is not None:
            self.decay += math.log1p(-rate * self.weight_decay)
            self.catch_up(rows)
            self.table.index_copy_(0, index, self.table.index_select(0, index).sub_(of_rows, alpha=rate))
            self.table.grad = None


def _summed_rows(grad: Tensor, rows: Tensor) -> Tensor:
    """A sparse gradient's sum for each of the ascending `rows`, which include all that it has.

    The host knows the result's size, as it would not for `coalesce`, and the order of each sum is fixed.
    """
    if not grad.is_sparse:
        return grad.index_select(0, rows)
    words, order = grad._indices()[0].sort(stable=True)
    return nn.functional.embedding_bag(order, grad._values(), torch.searchsorted(words, rows), mode="sum")
