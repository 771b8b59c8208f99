"""Keeps what heads solve while they prepare a support set, so that it can be saved and need not be solved again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor


class Solutions:
    """Those of one support set under one model. Make new ones when either changes.

    They only save time: what `stored` lacks is solved again. So a head that changes the meaning of its tensors needs
    no migration, but it must give its problem a new name.

    Attributes:
        tensors: all that were solved or taken from `stored`, by name.
    """

    def __init__(self, stored: Mapping[str, Tensor] | None = None) -> None:
        self.stored = stored or {}
        self.tensors: dict[str, Tensor] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Prepare the support set within this, and nothing else."""
        self.tensors = {}
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)


_IN_USE: ContextVar[Solutions | None] = ContextVar("solutions", default=None)


def solved(problem: str, shots: Tensor, count: int, solve: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    """The `count` tensors that `solve` gives for these shots. `problem` names the head and its settings."""
    solutions = None if torch.compiler.is_compiling() else _IN_USE.get()
    if solutions is None:
        return solve()
    first = len(solutions.tensors)
    names = [f"{first + i} {problem} {tuple(shots.shape)} {shots.dtype}" for i in range(count)]
    if all(name in solutions.stored for name in names):
        tensors: Sequence[Tensor] = [solutions.stored[name].to(shots.device) for name in names]
    else:
        tensors = [x.contiguous() for x in solve()]  # as they are stored, so that products round alike after loading
    solutions.tensors.update(zip(names, tensors, strict=True))
    return tensors
