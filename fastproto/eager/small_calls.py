"""The ops on labelled rows as a few lines that autograd differentiates, for calls so small that only launches count.

They take no matrix product, whose backward pass would follow autocast.
"""

import math

import torch
from torch import Tensor

from fastproto.reference.dtypes import widened

LONGEST_SUM = 512  # of rows that are added one after another
_NEGLIGIBLE = 1e-20


def _unit(x: Tensor) -> Tensor:
    """A zero vector stays zero, and gets no gradient."""
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / lengths.masked_fill(lengths == 0, math.inf)


def _scores(query: Tensor, shots: Tensor, scale: float, metric: str) -> Tensor:
    """Of vectors that broadcast against each other."""
    if metric == "sqdist":
        return (widened(query) - shots).square().sum(-1) * -scale
    query, shots = widened(query), widened(shots)
    scores = (_unit(query) * _unit(shots) if metric == "cosine" else query * shots).sum(-1)
    return scores if scale == 1 else scores * scale


def _reduced(scores: Tensor, keep: Tensor | None, reduce: str, k: int) -> Tensor:
    """Over the last dimension's kept scores."""
    if keep is not None:
        scores = scores.where(keep, -math.inf)
    if reduce == "logsumexp":
        # The gradient of `logsumexp` is exp(score − result), which loses digits where the scores are large.
        top = scores.detach().amax(-1).nan_to_num(0, 0, 0)
        return (scores - top.unsqueeze(-1)).exp().sum(-1).log() + top
    if k == 1:
        return scores.max(-1).values
    best = scores.sort(descending=True, stable=True).values[..., :k]
    if keep is None:
        return best.sum(-1)
    # A class with no shot keeps its first −inf.
    is_counted = torch.arange(best.shape[-1], device=best.device) < keep.sum(-1, keepdim=True).clamp(min=1)
    return best.where(is_counted, 0).sum(-1)


def class_scores(
    query: Tensor, support: Tensor, mask: Tensor | None, scale: float, metric: str, reduce: str, k: int
) -> Tensor:
    """(..., Q, D), (..., N, K, D), (..., N, K) → (..., Q, N)."""
    keep = None
    if mask is not None:
        keep = mask.bool().unsqueeze(-3)
        support = support.where(mask.bool().unsqueeze(-1), 0)
    return _reduced(_scores(query[..., None, None, :], support.unsqueeze(-4), scale, metric), keep, reduce, k)


def labelled_class_scores(
    query: Tensor, shots: Tensor, labels: Tensor, classes: int, scale: float, metric: str, reduce: str, k: int
) -> Tensor:
    """(..., Q, D), (..., S, D), (..., S) → (..., Q, N)."""
    groups = (labels.clamp(min=-1) + 1).unsqueeze(-2)
    shape = (*labels.shape[:-1], classes + 1, labels.shape[-1])
    members = labels.new_zeros(shape, dtype=torch.bool).scatter_(
        -2, groups, True
    )  # the first group is the dropped rows
    shots = shots.masked_fill(members[..., :1, :].mT, 0)
    scores = _scores(query.unsqueeze(-2), shots.unsqueeze(-3), scale, metric)
    return _reduced(scores.unsqueeze(-2), members[..., None, 1:, :], reduce, k)


def segment_pool(x: Tensor, labels: Tensor, classes: int, reduce: str) -> Tensor:
    """The sum or the mean: (S, D), (S) → (N, D)."""
    groups = labels.add(1).relu_()  # the first is the dropped rows
    rows = widened(x)
    pooled = rows.new_zeros(classes + 1, x.shape[1]).index_add_(0, groups, rows)
    if reduce == "mean":  # a count starts at a number that adding 1 rounds away, so that none is 0
        sizes = rows.new_full((classes + 1, 1), _NEGLIGIBLE).scatter_(0, groups.unsqueeze(1), 1, reduce="add")
        pooled.div_(sizes)
    return pooled[1:] if rows is x else pooled[1:].to(x.dtype)
