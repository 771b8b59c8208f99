"""A head that compares a query with every shot, as nearest neighbours and matching networks do."""

import copy

import torch
from torch import Tensor

from fastproto.models.batches import gather_rows
from fastproto.models.heads.base import Head
from fastproto.models.heads.prepared import PreparedClasses, numbers_per_class, shot_weights
from fastproto.ops.class_scores import checked_options, class_scores


class NearestHead(Head):
    """The logits are `fastproto.class_scores`: by default, minus the squared distance to a class's nearest shot.

    Args:
        metric: "dot", "cosine" or "sqdist".
        reduce: "max", "topk" or "logsumexp". Sums of the top k are comparable only among classes of at least k shots.
        k: for "topk".
        scale: multiplies each similarity. Training on cosines needs one of about 10.
    """

    transductive = False
    takes_groups = True
    ignores_rotation = True

    def __init__(self, metric: str = "sqdist", reduce: str = "max", k: int = 1, scale: float = 1.0) -> None:
        super().__init__()
        self.k = checked_options("NearestHead", metric, reduce, k, scale)
        self.metric = metric
        self.reduce = reduce
        self.scale = scale
        self.has_unscaled_logits = scale == 1

    def prepare(self, support: Tensor, support_mask: Tensor | None = None) -> PreparedClasses:
        return _Shots(*self.checked(support, support_mask), self)


class _Shots(PreparedClasses):
    def __init__(self, support: Tensor, mask: Tensor | None, head: NearestHead) -> None:
        super().__init__(support, mask)
        self.support = support
        self.mask = mask
        self.metric = head.metric
        self.reduce = head.reduce
        self.k = head.k
        self.scale = head.scale
        self.numbers_per_class = numbers_per_class(support, mask, None)

    def __call__(self, query: Tensor) -> Tensor:
        return class_scores(
            query, self.support, None, self.mask, metric=self.metric, reduce=self.reduce, k=self.k, scale=self.scale
        )

    def attention(self, query: Tensor) -> Tensor:
        """The softmax of the shots' scores for a log-sum-exp. Otherwise the winning shots share the weight equally."""
        shots_as_classes = self.support.flatten(-3, -2).unsqueeze(-2)
        scores = class_scores(query, shots_as_classes, metric=self.metric, scale=self.scale)
        scores = scores.unflatten(-1, self.support.shape[-3:-1])
        kept = self.kept.unsqueeze(-3)
        if self.reduce == "logsumexp":
            return shot_weights(scores, kept)
        ranks = torch.where(kept, scores, -torch.inf).argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
        wins = kept & (ranks < (self.k if self.reduce == "topk" else 1))
        return wins.to(scores.dtype) / wins.sum(-1, keepdim=True).clamp(min=1)

    def select(self, classes: Tensor) -> "_Shots":
        chosen = copy.copy(self)
        chosen.count = classes.shape[-1]
        chosen.support = gather_rows(self.support, classes)
        chosen.kept = chosen.mask = self.kept[classes]
        return chosen
