"""Leave-one-out on a support set: it chooses among the untrained heads, and puts logits on a scale."""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastproto.episodes.grouped import Grouped
from fastproto.models import Model
from fastproto.models.model import Encoded
from fastproto.models.untrained import CANDIDATES, Untrained

FOLDS = 10
Fold = tuple[Tensor, Tensor]  # the rows that stay, and those held out


def folds(classes: Tensor, enough: int) -> Iterator[Fold]:
    """Each holds out one shot of every class that has two or more, so that the classes stay comparable. They stop
    when `enough` have been held out. A class of more than twenty shots gives up a tenth of them."""
    generator = torch.Generator().manual_seed(0)
    sizes, order = classes.bincount(), torch.randperm(len(classes), generator=generator).to(classes.device)
    order = order[classes[order].argsort(stable=True)]
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(order), device=order.device) - (sizes.cumsum(0) - sizes)[classes[order]]
    fold_of = torch.where(sizes[classes] > 1, torch.where(sizes[classes] > 2 * FOLDS, rank % FOLDS, rank), -1)
    for fold in range(FOLDS):
        held = (fold_of == fold).nonzero()[:, 0]
        if enough <= 0 or len(held) == 0:
            return
        yield (fold_of != fold).nonzero()[:, 0], held[torch.randperm(len(held), generator=generator)[:enough]]
        enough -= len(held)


def choose_head(model: Untrained, supports: Iterable[tuple[Tensor, Tensor]], enough: int = 4000) -> Untrained:
    """The candidate that gets most held-out shots right, over support sets given as vectors and classes."""
    models = {name: model.with_head(name) for name in CANDIDATES}
    right, tried = dict.fromkeys(CANDIDATES, 0), 0
    for vectors, classes in supports:
        for stay, held in folds(classes, enough - tried):
            tried += len(held)
            for name, candidate in models.items():
                predicted = Grouped(candidate, (vectors,), stay, classes[stay]).topk((vectors[held],), 1)[1]
                right[name] += int((predicted[:, 0] == classes[held]).sum())
        if tried >= enough:
            break
    best = max(right, key=right.__getitem__)
    scores = ", ".join(f"{name} {count / max(tried, 1):.1%}" for name, count in right.items())
    reason = (
        f"by leave-one-out on {tried} support examples: {scores}" if tried else "since no class has a shot to spare"
    )
    logging.getLogger("fastproto").info(f"chose the head {best}, {reason}")
    return models[best]


class Scale(NamedTuple):
    """What logits mean for one support set."""

    centre: float  # as like a held-out example's own class as like its best other class
    slope: float
    sharpness: float  # the factor under which softmax fits the held-out examples best
    recall: float  # the share of them whose class was among those scored

    def scores(self, logits: Tensor) -> Tensor:
        return ((logits.double() - self.centre) * self.slope).sigmoid()


def measure_scale(model: Model, encoded: Encoded, classes: Tensor, shortlist: int | None, enough: int) -> Scale:
    """An example's best other class stands for what a query outside all classes would get."""
    everything = torch.arange(len(classes), device=classes.device)
    splits = list(folds(classes, enough))
    own, others, listed = [], [], []
    for stay, held in splits or [(everything, everything[:enough])]:
        support, query = Grouped(model, encoded, stay, classes[stay], shortlist), tuple(x[held] for x in encoded)
        logits, found = support.topk(query, support.most if shortlist else min(8, support.most))
        own.append(support.explain(query, classes[held])[0])
        others.append(logits.masked_fill(found == classes[held, None], -math.inf))
        listed.append((found == classes[held, None]).any(1))
    right, wrong = torch.cat(own).double(), torch.cat(others).double()
    rival = wrong.amax(1)
    if not rival.isfinite().all():  # one class
        rival = right - 4 * right.std(correction=0)
    if not splits:  # single shots match themselves, which says nothing; a match is taken to be one spread better
        right = rival + rival.std(correction=0) + 1e-3 * (right - rival).abs()
    spread = max(
        float((right.var(correction=0) + rival.var(correction=0)) / 2) ** 0.5,
        1e-3 * float((right - rival).abs().mean()),
        1e-30,
    )
    slope = min(max(float((right - rival).mean()) / spread, 0.5), 4) / spread
    factors = 2 ** torch.arange(-4, 4.1, 0.25, dtype=torch.float64, device=right.device) / spread
    gaps = torch.cat([torch.zeros_like(right[:, None]), wrong - right[:, None]], 1)
    losses = (factors[:, None, None] * gaps).logsumexp(-1).sum(-1) + factors * spread  # a few examples prove little
    recall = float(torch.cat(listed).double().mean()) if splits else math.nan
    return Scale(float((right + rival).mean() / 2), slope, float(factors[losses.argmin()]), recall)
