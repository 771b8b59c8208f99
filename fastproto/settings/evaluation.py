"""The settings of `evaluate`, `explain` and `predict`. The commands' flags take their defaults from here."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from fastproto.arguments import argument, check_at_least
from fastproto.settings.sizes import refuse_ranges

if TYPE_CHECKING:
    import torch
    from torch import nn

    from fastproto.data.descriptions import Descriptions
    from fastproto.data.examples import Examples
    from fastproto.scoring.resolving import Source

# These say which episodes are drawn.
EPISODE_OPTIONS = ["way", "shot", "queries", "episodes", "noise", "seed", "drop_small_classes", "na_rate", "dirichlet"]
QUERIES_ON_A_PAGE = 1  # of each class, by default in `explain`


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """The keyword arguments of `evaluate`.

    Attributes:
        way, queries, noise, seed, drop_small_classes, dirichlet: as in `EpisodeSampler`.
        shot: as there, or "all", which fits a `FewShotClassifier` to the whole of `support` and scores every example
            once. There are then no episodes, and all classes compete.
        support: draw the shots from these, and score every one of `examples` whose class is in the episode.
        descriptions: a text for each label, or their file. It is one more shot, or with `shot=0` the only one.
        na_rate: the share of the queries that come from classes outside the episode, and are "none of the above".
        na_threshold: that is the answer when the best logit is below this. By default the threshold is the one under
            which that share of the first 5,000 queries lie.
        checkpoint: a `Model`, a `Checkpoint`, or its folder.
        encoder: a Hugging Face model or its folder; without a checkpoint, all-MiniLM-L6-v2 or a multilingual one.
        model: the name of a head that needs no training; without a checkpoint, the best by leave-one-out by default.
            Or a model or a head of your own, into which a checkpoint's folder is loaded if there is one.
        shortlist: for MLMAN, score only this many nearest classes, which is approximate.
        device: the model is moved there.
        precision: "bfloat16" runs a pretrained encoder under autocast.
        top_k: also report how often the class is among this many, if every episode has more than that.
        distributed: share the episodes among the processes of PyTorch's default group, which all get the report.
    """

    # The episodes.
    way: int | range | Literal["all"] = 5
    shot: int | range | Literal["all"] = 5
    queries: int = 5
    episodes: int = 10_000
    noise: float = 0.0
    seed: int = 0
    drop_small_classes: bool = False
    support: Examples | None = None
    descriptions: Descriptions | None = None
    na_rate: float = 0.0
    na_threshold: float | None = None
    dirichlet: float | None = None

    # The model.
    checkpoint: Source | None = None
    encoder: str | nn.Module | None = None
    model: Any = None
    shortlist: int | None = None
    device: torch.device | str | None = None
    precision: str | None = None

    # What is reported, and how it runs.
    top_k: int = 5
    progress: bool = False
    distributed: bool = False

    def __post_init__(self) -> None:
        check_at_least(1, episodes=self.episodes, queries=self.queries, top_k=self.top_k)
        check_threshold(self.na_threshold)
        if self.na_rate and self.support is not None:
            raise ValueError(f"{argument('na_rate')} does not go with {argument('support')}")
        if self.dirichlet is not None and self.support is not None:
            raise ValueError(
                f"{argument('dirichlet')} does not go with {argument('support')}, with which every row is a query"
            )
        if self.na_threshold is not None and not self.na_rate:
            raise ValueError(f"{argument('na_threshold')} needs {argument('na_rate')}")
        if self.shot == "all" and (self.support is None or self.noise):
            raise ValueError(f"{argument('shot', 'all')} needs {argument('support')}, and takes no {argument('noise')}")
        if self.shot == "all":
            refuse_ranges(f"all classes compete with {argument('shot', 'all')}", way=self.way)

    @classmethod
    def of_only(cls, names: list[str], options: dict[str, Any]) -> EvaluationConfig:
        """For a function that takes only some of the options."""
        for name in options.keys() - names:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        return cls(**options)


@dataclass(frozen=True)
class AnswerConfig:
    """What the rows of `predict` and `FewShotClassifier.classify` hold."""

    top_k: int = 1
    reject_below: float = 0.0
    reject_label: str = "none of these"
    queries_at_once: int = 2048

    def __post_init__(self) -> None:
        check_at_least(1, top_k=self.top_k, queries_at_once=self.queries_at_once)
        if not 0 <= self.reject_below <= 1:
            raise ValueError(f"{argument('reject_below')} must be from 0 to 1, got {self.reject_below}")


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not math.isfinite(threshold):
        raise ValueError(f"{argument('na_threshold')} must be a finite number, got {threshold}")
