"""SGD with weight decay, at a cost that does not grow with the vocabulary."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from fastproto.devices import upload

_DEVICES_WITH_FUSED_SGD = ("cuda", "mps", "xpu")


class LazySGD(Optimizer):
    """Gives the weights of `torch.optim.SGD(params, lr, weight_decay=weight_decay)`, within rounding.

    It is the default optimiser of `train`. Any other, and a compiled model, gets a dense gradient of the word table.

    A step reads a few thousand rows of a word table, and all that happens to the others is decay. So each row's decay
    is put off until the row is needed. Call `catch_up(rows)` before a forward pass reads those rows, and `catch_up()`
    when training is over.

    Off the CPU, all dense gradients go to PyTorch's fused SGD in one call, the table's too.

    Args:
        table: the weight of an `nn.Embedding(sparse=True)`, which must be among `params`.
    """

    _rows_read: Tensor | None = None  # since the last step

    # PyTorch wraps these two in a guard against its compiler, and importing that would add seconds to every run.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)

    def __init__(self, params: ParamsT, lr: float, weight_decay: float = 0.0, table: Tensor | None = None) -> None:
        if not (lr >= 0 and weight_decay >= 0 and lr * weight_decay < 1):
            raise ValueError(
                f"lr and weight_decay must be at least 0, with a product below 1; got {lr}, {weight_decay}"
            )
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        if table is None:
            return
        if not any(table is parameter for group in self.param_groups for parameter in group["params"]):
            raise ValueError("table must be one of params")
        # The logarithm of all the decay so far, and how much of it each row has had. The host keeps both.
        self.state[table] = {"decay": 0.0, "applied": torch.zeros(len(table), dtype=torch.float64, device="cpu")}

    @property
    def table(self) -> Tensor | None:
        return next(iter(self.state), None)

    @torch.no_grad()
    def catch_up(self, rows: Tensor | None = None) -> None:
        """Applies the decay that these rows are owed. They are distinct and on the CPU; by default all are taken."""
        table = self.table
        if table is None:
            return
        self._rows_read = rows
        state = self.state[table]
        applied = state["applied"] if rows is None else state["applied"][rows]
        factors = upload((state["decay"] - applied).exp().to(table.dtype), table.device).unsqueeze(1)
        if rows is None:
            table.mul_(factors)
            state["applied"].fill_(state["decay"])
        else:
            index = upload(rows, table.device)
            table.index_copy_(0, index, table.index_select(0, index).mul_(factors))
            state["applied"].index_fill_(0, rows, state["decay"])

    @contextmanager
    def caught_up(self) -> Iterator[None]:
        """All rows are up to date inside. Afterwards they are as before, so a look does not change the rounding."""
        table = self.table
        if table is None:
            yield
            return
        weights = table.detach().clone()
        applied = self.state[table]["applied"].clone()
        self.catch_up()
        yield
        table.detach().copy_(weights)
        self.state[table]["applied"] = applied

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            rate = group["lr"]
            weight_decay = group["weight_decay"]
            together = []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not parameter.is_cpu and not parameter.grad.is_sparse:
                    together.append(parameter)
                elif parameter in self.state:  # only the table has any
                    self._step_table(parameter, parameter.grad, rate, weight_decay)
                else:
                    decayed = parameter.grad.to_dense().add(parameter, alpha=weight_decay)
                    parameter.sub_(decayed, alpha=rate)
            if together:
                _step_together(together, rate, weight_decay)
        return loss

    def _step_table(self, table: Tensor, grad: Tensor, rate: float, weight_decay: float) -> None:
        self.state[table]["decay"] += math.log1p(-rate * weight_decay)
        if not grad.is_sparse:
            self.catch_up()
            table.sub_(grad, alpha=rate)
            return
        grad = grad if grad.is_coalesced() else grad.coalesce()
        (index,) = grad.indices()
        # Reading the rows back from a GPU would wait for it.
        self.catch_up(index.cpu() if index.is_cpu or self._rows_read is None else self._rows_read)
        self._rows_read = None
        table.index_copy_(0, index, table.index_select(0, index).sub_(grad.values(), alpha=rate))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would round the record of the decay to the table's dtype, and move it to the table's device."""
        super().load_state_dict(state_dict)
        for state, stored in zip(self.state.values(), state_dict["state"].values(), strict=True):
            state["applied"] = stored["applied"].to("cpu", copy=True)


def _step_together(parameters: list[Any], rate: float, weight_decay: float) -> None:
    """This decays every row of a table at once, and so leaves the decay that its rows are owed as it is."""
    gradients = [x.grad for x in parameters]
    is_fused = all(x.device.type in _DEVICES_WITH_FUSED_SGD and x.is_floating_point() for x in parameters)
    without_momentum: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
    no_buffers: list[Tensor | None] = [None] * len(parameters)
    sgd(parameters, gradients, no_buffers, fused=is_fused, lr=rate, weight_decay=weight_decay, **without_momentum)
