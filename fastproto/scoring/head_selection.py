"""Chooses among the heads that need no training, by leave-one-out."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.models import RidgeHead
from fastproto.models.untrained import CANDIDATES, Untrained
from fastproto.scoring.encoding import RowEncoder, refuse_nan
from fastproto.scoring.folds import FOLDS, Fold, folds
from fastproto.scoring.held_out import MOST_HELD_OUT, HeldOut, Scorer, Shots, joined, score_folds, search_classes
from fastproto.scoring.intervals import format_interval, wilson_interval

EPISODES_TO_CHOOSE_BY = 20
_NUMBERS_AT_ONCE = 1 << 20  # in the shots of a batch of folds
EQUAL_CANDIDATES = dict.fromkeys(CANDIDATES, 0.0)


class Choice(NamedTuple):
    model: Untrained
    held_out: HeldOut | None  # its results
    fair_accuracy: float | None  # the best of several heads looks too good on the examples that chose it


def choose_head_for_episodes(model: Untrained, encode: RowEncoder, supports: Tensor) -> Untrained:
    """As `choose_head` does, with many folds in a call. `supports` (E, N, K) are row numbers."""
    _, way, shot = supports.shape
    models = {name: model.with_head(name) for name in CANDIDATES}
    parts: dict[str, list[Tensor]] = {name: [] for name in CANDIDATES}
    size = max(1, _NUMBERS_AT_ONCE // max(1, way * shot * encode.numbers_per_row))
    for _, of_one_shape in itertools.groupby(_folds_of(supports), lambda pair: tuple(map(len, pair[1]))):
        while batch := list(itertools.islice(of_one_shape, size)):
            shots = encode(torch.stack([rows[fold.kept].view(way, -1) for rows, fold in batch]).squeeze(0))
            held_out = encode(torch.stack([rows[fold.held_out] for rows, fold in batch]).squeeze(0))
            truth = torch.cat([fold.held_out // shot for _, fold in batch])
            for name, candidate in models.items():
                logits, best = candidate.prepare_encoded(shots).topk(candidate.as_query(held_out))
                refuse_nan(logits)
                parts[name].append(best.flatten().cpu() == truth)
    return models[_best({name: torch.cat(found) for name, found in parts.items() if found}, EQUAL_CANDIDATES)]


def _folds_of(supports: Tensor) -> Iterator[tuple[Tensor, Fold]]:
    """Each fold, with the rows of its episode, until enough shots have been held out."""
    _, way, shot = supports.shape
    classes = torch.arange(way).repeat_interleave(shot)
    left = MOST_HELD_OUT
    of_whole_episode = list(folds(classes, left)) if shot else []
    for rows in supports.flatten(1):
        splits = of_whole_episode if left >= len(classes) else list(folds(classes, left))
        left -= sum(len(fold.held_out) for fold in splits)
        yield from ((rows, fold) for fold in splits)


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
    are_right = {name: held_out.is_right for name, held_out in results.items() if held_out}
    best = _best(are_right, candidates)
    return Choice(models[best], results[best], _accuracy_of_choosing(are_right, candidates) if tried else None)


def _best(are_right: Mapping[str, Tensor], candidates: Mapping[str, float]) -> str:
    """Also logs the choice."""
    tried = max(map(len, are_right.values()), default=0)
    accuracies = {name: float(is_right.double().mean()) for name, is_right in are_right.items()}
    best = max(candidates, key=lambda name: accuracies.get(name, 0) + candidates[name])
    figures = ", ".join(
        f"{name} {accuracy:.1%} ({format_interval(*wilson_interval(accuracy * tried, tried))})"
        for name, accuracy in accuracies.items()
    )
    reason = f"by leave-one-out on {tried} examples: {figures}" if tried else "since no class has a shot to spare"
    logging.getLogger("fastproto").info(f"chose the head {best}, {reason}")
    return best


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
