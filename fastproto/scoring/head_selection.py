"""Chooses among the heads that need no training, by leave-one-out."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from fastproto.models.encoders.vectors import Vectors
from fastproto.models.untrained import CANDIDATES, Untrained
from fastproto.scoring.encoding import RowEncoder
from fastproto.scoring.folds import folds
from fastproto.scoring.support_set import SupportSet

EPISODES_TO_CHOOSE_BY = 20


def choose_head_for_episodes(model: Untrained, encode: RowEncoder, supports: Tensor) -> Untrained:
    """`supports` (E, N, K) are row numbers."""
    _, way, shot = supports.shape
    classes = torch.arange(way, device=model.encoder.device).repeat_interleave(shot)
    with_shots = supports.flatten(1) if shot else supports[:0]
    return choose_head(model, ((model.vectors_in(encode(rows)), classes) for rows in with_shots))


def choose_head(model: Untrained, supports: Iterable[tuple[Tensor, Tensor]], enough: int = 4000) -> Untrained:
    """The candidate that gets most held-out shots right. Each support set is given as its vectors and their classes."""
    candidates = {name: model.with_head(name) for name in CANDIDATES}
    right = dict.fromkeys(CANDIDATES, 0)
    tried = 0
    for vectors, classes in supports:
        for kept, held_out in folds(classes, enough - tried):
            tried += len(held_out)
            for name, candidate in candidates.items():
                support = SupportSet(candidate, Vectors(vectors), kept, classes[kept])
                _, predicted = support.topk(Vectors(vectors[held_out]), 1)
                right[name] += int((predicted.flatten() == classes[held_out]).sum())
        if tried >= enough:
            break
    best = max(right, key=right.__getitem__)
    if tried:
        accuracies = ", ".join(f"{name} {count / tried:.1%}" for name, count in right.items())
        reason = f"by leave-one-out on {tried} support examples: {accuracies}"
    else:
        reason = "since no class has a shot to spare"
    logging.getLogger("fastproto").info(f"chose the head {best}, {reason}")
    return candidates[best]
