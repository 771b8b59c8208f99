"""Chooses among the heads that need no training, by leave-one-out."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.models import RidgeHead
from fastproto.models.untrained import CANDIDATES, Untrained
from fastproto.scoring.encoding import RowEncoder
from fastproto.scoring.folds import FOLDS
from fastproto.scoring.held_out import MOST_HELD_OUT, HeldOut, Scorer, Shots, joined, score_folds, search_classes
from fastproto.scoring.intervals import format_interval, wilson_interval

EPISODES_TO_CHOOSE_BY = 20
EQUAL_CANDIDATES = dict.fromkeys(CANDIDATES, 0.0)


class Choice(NamedTuple):
    model: Untrained
    held_out: HeldOut | None  # its results
    fair_accuracy: float | None  # the best of several heads looks too good on the examples that chose it


def choose_head_for_episodes(model: Untrained, encode: RowEncoder, supports: Tensor) -> Untrained:
    """`supports` (E, N, K) are row numbers."""
    _, way, shot = supports.shape
    classes = torch.arange(way).repeat_interleave(shot)
    with_shots = supports.flatten(1) if shot else supports[:0]
    return choose_head(model, (Shots(encode(rows), classes) for rows in with_shots)).model


def choose_head(
    model: Untrained,
    supports: Iterable[Shots],
    candidates: Mapping[str, float] = EQUAL_CANDIDATES,
    score: Scorer = search_classes,
) -> Choice:
    """The head that gets most held-out examples right, and its results.

    `candidates` gives each head's name, and a head start that is added to its accuracy. The first wins a tie.
    """
    models = {name: model.with_head(name) for name in candidates}
    for candidate in models.values():
        if isinstance(candidate.head, RidgeHead):
            candidate.head.will_prepare_the_same_rows = True
    parts: dict[str, list[HeldOut]] = {name: [] for name in candidates}
    tried = 0
    for shots in supports:
        splits = shots.folds(MOST_HELD_OUT - tried)
        for name, candidate in models.items():
            parts[name] += filter(None, [score_folds(candidate, shots, splits, score)])
        tried += sum(len(fold.held_out) for fold in splits)
        if tried >= MOST_HELD_OUT:
            break
    results = {name: joined(found) for name, found in parts.items()}
    accuracies = {name: held_out.accuracy for name, held_out in results.items() if held_out}
    best = max(candidates, key=lambda name: accuracies.get(name, 0) + candidates[name])
    figures = ", ".join(
        f"{name} {accuracy:.1%} ({format_interval(*wilson_interval(accuracy * tried, tried))})"
        for name, accuracy in accuracies.items()
    )
    reason = f"by leave-one-out on {tried} examples: {figures}" if tried else "since no class has a shot to spare"
    logging.getLogger("fastproto").info(f"chose the head {best}, {reason}")
    are_right = {name: held_out.is_right for name, held_out in results.items() if held_out}
    return Choice(models[best], results[best], _accuracy_of_choosing(are_right, candidates) if tried else None)


def _accuracy_of_choosing(are_right: Mapping[str, Tensor], candidates: Mapping[str, float]) -> float:
    """Each tenth of the examples is answered by the head that is best on the other nine tenths."""
    table = torch.stack(list(are_right.values())).double()
    head_starts = torch.tensor([candidates[name] for name in are_right], dtype=torch.float64)
    parts = torch.arange(table.shape[1]) % FOLDS
    right = 0.0
    for part in parts.unique():
        best = (table[:, parts != part].mean(1).nan_to_num() + head_starts).argmax()
        right += float(table[best, parts == part].sum())
    return right / table.shape[1]
