"""SGD with weight decay, at a cost that does not grow with the vocabulary."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class LazySGD:
    """Gives the weights of `torch.optim.SGD`, within rounding.

    A step reads a few thousand rows of the word table, and all that happens to the others is decay. So each row's
    decay is put off until `catch_up` is called for it. The table's gradient must be sparse.

    A gradient whose norm exceeds `max_norm` is scaled down to it, unless that is 0.
    """

    def __init__(self, model: nn.Module, table: Tensor, weight_decay: float, max_norm: float = 0) -> None:
        self.table, self.weight_decay, self.max_norm = table, weight_decay, max_norm
        self.dense = [p for p in model.parameters() if p is not table]
        self.decay = 0.0  # the logarithm of all the decay so far
        self.applied = torch.zeros(len(table), dtype=torch.float64)  # and how much of it each row has had

    @torch.no_grad()
    def catch_up(self, rows: Tensor | None = None) -> None:
        """Brings these rows (distinct, on the CPU; all by default) up to date. Call it before they are read."""
        if self.table.requires_grad:
            index = slice(None) if rows is None else rows
            self.table[index] *= (self.decay - self.applied[index]).exp().to(self.table).unsqueeze(1)
            self.applied[index] = self.decay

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
        """Applies and clears the gradients. `rows` are those of the table that the step read."""
        dense = [(p, p.grad) for p in self.dense if p.grad is not None]
        sparse = None if self.table.grad is None else self.table.grad.coalesce()
        if self.max_norm:
            gradients = [grad for _, grad in dense] + ([] if sparse is None else [sparse.values()])
            scale = (self.max_norm / nn.utils.get_total_norm(gradients)).clamp(max=1)
            for grad in gradients:
                grad.mul_(scale)
        for parameter, grad in dense:
            parameter.sub_(grad.add(parameter, alpha=self.weight_decay), alpha=rate)
            parameter.grad = None
        if sparse is not None:
            self.decay += math.log1p(-rate * self.weight_decay)
            self.catch_up(rows)
            self.table[sparse.indices()[0]] -= rate * sparse.values()
            self.table.grad = None
