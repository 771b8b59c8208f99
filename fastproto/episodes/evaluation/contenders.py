"""What a comparison scores: checkpoints, and heads that share one encoding of the rows."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastproto.arguments import argument
from fastproto.checkpoint import Checkpoint
from fastproto.episodes.distributed import is_first
from fastproto.episodes.evaluation.report import Report
from fastproto.episodes.evaluation.run import Task
from fastproto.models import HEADS, Model, VectorEncoder
from fastproto.models.batches import Batch
from fastproto.models.registry import is_model_class
from fastproto.models.through_forward import for_scoring
from fastproto.scoring.encoding import encode_all, evaluating
from fastproto.scoring.resolving import ModelChoice

Runs = Mapping[str, Any] | Sequence[Any]


class Contender(NamedTuple):
    checkpoint: Checkpoint
    is_head: bool  # and so has no training seed


def named_runs(runs: Runs) -> dict[str, Any]:
    """A head in a list goes by its own name, or by that of its class."""
    if isinstance(runs, Mapping):
        return dict(runs)
    if not isinstance(runs, list | tuple):
        raise TypeError(f"runs must be a list of heads, or a dict of heads and lists of checkpoints; got {runs!r}")
    names = [run if isinstance(run, str) else getattr(run, "__name__", type(run).__name__) for run in runs]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name} is in the list twice; a dict gives each run a name of its own")
    return dict(zip(names, runs, strict=True))


def _is_head(source: Any, is_listed: bool) -> bool:
    if isinstance(source, str):
        return not is_listed
    return callable(source) and not isinstance(source, Model) and not is_model_class(source)


class Contenders:
    """All are loaded at once, so that a bad one fails before any is scored."""

    def __init__(self, task: Task, runs: Mapping[str, Any]) -> None:
        self.task = task
        self.choice = ModelChoice.of(task.config)
        self.groups = {name: self._group(name, run) for name, run in runs.items()}
        if not any(one.is_head for group in self.groups.values() for one in group):
            for name in ("encoder", "checkpoint"):
                if getattr(self.choice, name) is not None:
                    raise ValueError(f"{argument(name)} is what heads are put on, and no run is a head")

    def _group(self, name: str, run: Any) -> list[Contender]:
        is_list = isinstance(run, list | tuple)
        if run is None or (is_list and not run):
            raise ValueError(f"the run {name} needs a head, or a list of one or more checkpoints")
        sources = run if is_list else [run]
        for source in sources if is_list else ():
            if isinstance(source, str) and source in HEADS and not os.path.exists(source):
                raise ValueError(
                    f"the run {name} lists {source}, and there is no such folder; a head is a run by itself"
                )
        return [self._head(x) if _is_head(x, is_list) else self._checkpoint(x) for x in sources]

    def _checkpoint(self, source: Any) -> Contender:
        choice = dataclasses.replace(self.choice, checkpoint=source, encoder=None)
        return Contender(choice.resolve(self.task.pool), is_head=False)

    def _head(self, head: Any) -> Contender:
        if self.choice.model is not None:
            raise ValueError(f"{argument('model')} must be None, since the runs name their heads")
        if self._trained is not None and head == self._trained.model.name:  # it keeps its weights, as in `evaluate`
            return Contender(self._trained, is_head=True)
        choice = ModelChoice(None, self._base.model.encoder, head, self.choice.shortlist, self.choice.device)
        model = choice.resolve(self.task.pool).model
        return Contender(dataclasses.replace(self._base, model=model), is_head=True)

    @functools.cached_property
    def _trained(self) -> Checkpoint | None:
        """The checkpoint that the heads are put on."""
        return None if self.choice.checkpoint is None else self.choice.resolve(self.task.pool)

    @functools.cached_property
    def _base(self) -> Checkpoint:
        """What gives the heads their vectors."""
        choice = self.choice if self._trained is None else ModelChoice(self._trained)
        return dataclasses.replace(choice, model="proto").resolve(self.task.pool)

    @functools.cached_property
    def _vectors(self) -> Batch:
        model = self._base.model
        inputs = self.task.inputs_for(model)
        if type(model.encoder) is VectorEncoder and self.choice.checkpoint is None:
            return inputs  # a large array is not copied
        progress = self.task.config.progress and is_first()
        with evaluating(model):
            scoring = for_scoring(model)
            return scoring.vectors_in(encode_all(scoring, model.encoder.placed(inputs), progress))

    def report(self, contender: Contender) -> Report:
        checkpoint, is_head = contender
        model = checkpoint.model
        if not is_head or model.takes_maps or checkpoint is self._trained:
            return self.task.report(checkpoint)
        encoder = VectorEncoder(self._vectors.shape[-1]).to(model.encoder.device)
        return self.task.report(dataclasses.replace(checkpoint, model=Model(encoder, model.head)), self._vectors)
