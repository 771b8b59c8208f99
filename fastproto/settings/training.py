"""Every setting of a training run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fastproto.arguments import argument, check_at_least
from fastproto.settings.sizes import sizes_of, spelled

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.optim import Optimizer

    from fastproto.data import WordVectors
    from fastproto.data.source import PathLike


def option(default: Any, flag_help: str | None = None, recorded: bool = True, parse: Any = None) -> Any:
    """A field of `TrainingConfig`.

    Args:
        flag_help: with it, `fastproto train` gets a flag for the field.
        recorded: whether it changes the weights. A checkpoint then records it, and resuming needs the same value.
            A run that was saved before the field existed counts as having had the default.
        parse: the flag's type, if the default does not show it.
    """
    return dataclasses.field(default=default, metadata={"help": flag_help, "recorded": recorded, "parse": parse})


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The keyword arguments of `train`. The help of `fastproto train` explains those that have a flag.

    Attributes:
        way, shot, queries, noise, seed, drop_small_classes, na_rate, dirichlet: as in `EpisodeSampler`.
        descriptions: a text for each label, or their file.
        settings: further arguments of the model's class, such as `max_length` or `instance_attention`.
        optimizer: a function from the list of parameters to an optimiser, in place of SGD; or that optimiser.
            `learning_rate`, `weight_decay` and `encoder_learning_rate` are refused beside it.
        schedule: a function from an optimiser and the number of steps to a scheduler, in place of the model's recipe.
            It is stepped after every step, except that `ReduceLROnPlateau` is stepped at every report. That one watches
            the validation accuracy in the mode "max", and else the training loss.
        device: by default where the model is, which for a new one is the CPU.
        resume: a run that has finished is left as it is. An unfinished one keeps the `pooling` that it had.
        overwrite: files in `out` that are no part of the earlier run are left alone.
        precision: "bfloat16" runs a pretrained encoder under autocast.
        out: a folder for the checkpoint and the metrics.
        progress: show a progress bar and the reports on standard error.
        distributed: share each step's episodes among the processes of PyTorch's default group. The first one saves.
    """

    # The episodes.
    way: int | range | Literal["all"] = option(20)
    shot: int | range = option(5)
    queries: int = option(5)
    noise: float = option(0.0)
    seed: int = option(0)
    drop_small_classes: bool = option(False, recorded=False)  # the classes themselves are recorded
    na_rate: float = option(0.0)
    dirichlet: float | None = option(None)
    descriptions: Mapping[Any, str] | PathLike | None = option(None, recorded=False)  # the data's digest covers them

    # The model, unless it is already built. Its checkpoint records what became of these.
    settings: Mapping[str, Any] | None = option(None, recorded=False)
    vectors: WordVectors | PathLike | None = option(
        None, "a file of word vectors: GloVe, word2vec or FewRel JSON; by default they are learnt", False, str
    )
    encoder: str | nn.Module | None = option(
        None, "a Hugging Face model or its folder, in place of the CNN", False, str
    )
    finetune: bool = option(False, "train that encoder too")
    pooling: str | None = option(
        None,
        "own for that encoder's vector, or entities for its states at their markers (entities when fine-tuning on "
        "relations, else own)",
        False,
        str,
    )

    # The optimisation.
    steps: int | None = option(None, "training steps; by default the model's published recipe", parse=int)
    batch: int | None = option(None, "episodes a step; by default the model's published recipe", parse=int)
    learning_rate: float = option(0.1, "the first rate of SGD")
    weight_decay: float = option(1e-5, "the weight decay of SGD")
    encoder_learning_rate: float = option(2e-5, "the first rate of AdamW, which tunes a pretrained encoder")
    max_grad_norm: float = option(10.0, "clip gradients to this norm; 0 for none")
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | Optimizer | None = option(None)
    schedule: Callable[[Optimizer, int], Any] | None = option(None)

    # The reports.
    val_every: int = option(1000, "steps between reports")
    val_episodes: int = option(500, "episodes a report")
    val_noise: float = option(0.0, "the noise rate of those episodes")
    keep: Literal["last", "best"] = option("last", "last, or best for the weights that did best in validation")

    # Where and how it runs.
    out: PathLike | None = option(None, recorded=False)
    save_every: int = option(1000, "steps between saves; 0 saves at the end alone", recorded=False)
    resume: bool = option(
        False, "continue the run in the folder, with the same arguments, or start it if there is none", recorded=False
    )
    overwrite: bool = option(False, "replace the run in the folder, once the new one has finished", recorded=False)
    device: torch.device | str | None = option(None, recorded=False)
    precision: str | None = option(None, recorded=False)
    progress: bool = option(False, recorded=False)
    distributed: bool = option(False, recorded=False)

    def __post_init__(self) -> None:
        check_at_least(1, steps=1 if self.steps is None else self.steps, batch=1 if self.batch is None else self.batch)
        check_at_least(1, val_every=self.val_every, val_episodes=self.val_episodes)
        sizes_of("way", 2 if self.way == "all" else self.way, 2)
        sizes_of("shot", self.shot, 0)
        check_at_least(0, save_every=self.save_every)
        self._require("keep", self.keep in ("last", "best"), "'last' or 'best'")
        self._require("weight_decay", 0 <= self.weight_decay < math.inf, "0 or a positive number")
        self._require("max_grad_norm", 0 <= self.max_grad_norm < math.inf, "0 or a positive number")
        self._require("encoder_learning_rate", 0 < self.encoder_learning_rate < 1, "above 0 and below 1")
        highest_rate = 1 / self.weight_decay if self.weight_decay else math.inf
        self._require("learning_rate", 0 < self.learning_rate < highest_rate, f"above 0 and below {highest_rate:g}")
        self._require("schedule", self.schedule is None or callable(self.schedule), "a function of (optimizer, steps)")
        if self.optimizer is not None:
            from torch.optim import Optimizer

            is_usable = callable(self.optimizer) or isinstance(self.optimizer, Optimizer)
            self._require("optimizer", is_usable, "a function of the parameters, or an optimiser")
            self.refuse_given(["learning_rate", "weight_decay", "encoder_learning_rate"], "the optimizer has its own")
        if self.resume and (self.out is None or self.overwrite):
            raise ValueError(
                f"{argument('resume')} needs {argument('out')}, and does not go with {argument('overwrite')}"
            )

    def _require(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{argument(name)} must be {what}, got {getattr(self, name)!r}")

    def refuse_given(self, names: list[str], reason: str) -> None:
        """Raises if one of these fields is set, since it would have no effect."""
        for name in names:
            value = getattr(self, name)
            if value and value != getattr(TrainingConfig, name):
                raise ValueError(f"{argument(name)} cannot be given here: {reason}")

    @property
    def support_size(self) -> int:
        """K, the most rows that a class has in a support set."""
        return sizes_of("shot", self.shot, 0)[-1] + (self.descriptions is not None)

    def recorded(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if field.metadata["recorded"]]
        return {name: spelled(getattr(self, name)) for name in names}
