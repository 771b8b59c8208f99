"""The formulas of the ops that reduce labelled rows within each class."""

import math

import torch
from torch import Tensor

from fastproto.reference.dtypes import widened

METRICS = ("dot", "cosine", "sqdist")
SCORE_REDUCTIONS = ("max", "topk", "logsumexp")
POOL_REDUCTIONS = ("mean", "sum", "max")


def check_choice(owner: str, name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{owner}: {name} must be one of {', '.join(choices)}; got {value!r}")


def flat_shots(
    support: Tensor, labels: Tensor | None, support_mask: Tensor | None, classes: int | None
) -> tuple[Tensor, Tensor, int]:
    """Either form of a support set as rows (..., S, D), labels (..., S) with −1 for a masked row, and N."""
    is_padded = labels is None
    if labels is None:
        classes, K = support.shape[-3:-1]
        labels = torch.arange(classes, device=support.device).unsqueeze(-1).expand(-1, K)
    labels = labels.long()
    if classes is None:
        classes = max(int(labels.max()) + 1, 0) if labels.numel() else 0
    if support_mask is not None:
        labels = torch.where(support_mask.bool(), labels, -1)
    return (support.flatten(-3, -2), labels.flatten(-2), classes) if is_padded else (support, labels, classes)


def _unit(x: Tensor) -> Tensor:
    """A zero vector stays zero, and gets no gradient."""
    squares = x.square().sum(-1, keepdim=True)
    return torch.where(squares == 0, 0, x / torch.where(squares == 0, 1, squares).sqrt())


def _similarities(query: Tensor, shots: Tensor, metric: str) -> Tensor:
    """(..., Q, D), (..., S, D) → (..., Q, S)."""
    if metric == "sqdist":
        return -(query.unsqueeze(-2) - shots.unsqueeze(-3)).square().sum(-1)
    return _unit(query) @ _unit(shots).mT if metric == "cosine" else query @ shots.mT


# Below, `values` are (..., R, S) and `groups` are (..., 1, S). A row's group is its label plus 1, or 0 if dropped.


def _groups(labels: Tensor) -> Tensor:
    return (labels.long().clamp(min=-1) + 1).unsqueeze(-2)


def _sums(values: Tensor, groups: Tensor, classes: int) -> Tensor:
    """Each group's sum, (..., R, N + 1)."""
    values, groups = torch.broadcast_tensors(values, groups)
    return values.new_zeros(*values.shape[:-1], classes + 1).scatter_add(-1, groups, values)


def _counts(groups: Tensor, classes: int) -> Tensor:
    return _sums(torch.ones_like(groups), groups, classes)


def _sums_of_best(values: Tensor, groups: Tensor, classes: int, k: int) -> Tensor:
    """The sum of each group's k largest values. NaN is the largest, and the first of equal values wins."""
    values, groups = torch.broadcast_tensors(values, groups)
    by_value = values.argsort(dim=-1, descending=True, stable=True)
    sorted_groups, by_group = groups.gather(-1, by_value).sort(dim=-1, stable=True)
    sorted_values = values.gather(-1, by_value.gather(-1, by_group))
    counts = _counts(groups, classes)
    starts = counts.cumsum(-1) - counts
    ranks = torch.arange(values.shape[-1], device=values.device) - starts.gather(-1, sorted_groups)
    return _sums(torch.where(ranks < k, sorted_values, 0), sorted_groups, classes)


def _logsumexps(values: Tensor, groups: Tensor, classes: int) -> Tensor:
    values, groups = torch.broadcast_tensors(values, groups)
    largest = _sums_of_best(values.detach(), groups, classes, 1).nan_to_num(0, 0, 0)
    totals = _sums((values - largest.gather(-1, groups)).exp(), groups, classes)
    return largest + torch.where(_counts(groups, classes) > 0, totals, 1).log()


def class_scores(
    query: Tensor,
    support: Tensor,
    labels: Tensor | None = None,
    support_mask: Tensor | None = None,
    *,
    classes: int | None = None,
    metric: str = "dot",
    reduce: str = "max",
    k: int = 1,
    scale: float = 1.0,
) -> Tensor:
    """(..., Q, D) with (..., N, K, D), or with (..., S, D) and labels (..., S) → (..., Q, N)."""
    check_choice("class_scores", "metric", metric, METRICS)
    check_choice("class_scores", "reduce", reduce, SCORE_REDUCTIONS)
    shots, labels, classes = flat_shots(support, labels, support_mask, classes)
    groups = _groups(labels)
    shots = torch.where(groups.mT > 0, widened(shots), 0)
    scores = torch.where(groups > 0, scale * _similarities(widened(query), shots, metric), 0)
    if reduce == "logsumexp":
        reduced = _logsumexps(scores, groups, classes)
    else:
        reduced = _sums_of_best(scores, groups, classes, k if reduce == "topk" else 1)
    return torch.where(_counts(groups, classes) > 0, reduced, -math.inf)[..., 1:]


def segment_pool(x: Tensor, labels: Tensor, classes: int, reduce: str = "mean") -> Tensor:
    """(..., S, D), (..., S) → (..., N, D)."""
    check_choice("segment_pool", "reduce", reduce, POOL_REDUCTIONS)
    groups = _groups(labels)
    features = widened(x).mT
    pooled = _sums_of_best(features, groups, classes, 1) if reduce == "max" else _sums(features, groups, classes)
    if reduce == "mean":
        pooled = pooled / _counts(groups, classes).clamp(min=1)
    return pooled[..., 1:].mT.to(x.dtype)
