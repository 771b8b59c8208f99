"""Prepared classes whose logits are linear in the query, and what the heads that make them share."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastproto.models.batches import gather_rows
from fastproto.models.heads.prepared import PreparedClasses, kept_shots, numbers_per_class
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.core.op import check_call
from fastproto.ops.core.signature import Input, Signature
from fastproto.ops.layers.episode import unit

_QUERY = Signature("head", (Input("support", "N D"), Input("query", "Q D")), ())


def as_rows(x: Tensor, normalize: bool) -> Tensor:
    """In float32 or wider, and perhaps at unit length."""
    return unit(x) if normalize else x.to(torch.promote_types(x.dtype, torch.float32))


def check_query(query: Tensor, classes: Tensor) -> None:
    """Raises unless the queries go with `classes`, which has a vector for each class."""
    check_call(_QUERY, (classes, query))


def joined_shots(groups: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor]:
    """The rows of all groups (..., S, D), and which of them are shots (..., S)."""
    rows = torch.cat([support.flatten(-3, -2) for support, _ in groups], -2)
    return rows, torch.cat([kept_shots(*group).flatten(-2) for group in groups], -1)


class LinearClasses(PreparedClasses):
    """The logit is weights (..., N, D) · query + bias (..., N). With `normalize`, the query is at unit length."""

    def __init__(self, support: Tensor, mask: Tensor | None, weights: Tensor, bias: Tensor, normalize: bool) -> None:
        super().__init__(support, mask)
        self.weights = weights
        self.bias = bias
        self.normalize = normalize
        self.numbers_per_class = numbers_per_class(support, mask, None)

    def __call__(self, query: Tensor) -> Tensor:
        check_query(query, self.weights)
        with without_autocast(query):
            logits = as_rows(query, self.normalize) @ self.weights.mT + self.bias.unsqueeze(-2)
        return logits.where(self.kept.any(-1).unsqueeze(-2), -math.inf)

    def select(self, classes: Tensor) -> "LinearClasses":
        chosen = copy.copy(self)
        chosen.count = classes.shape[-1]
        chosen.kept = self.kept[classes]
        chosen.weights = gather_rows(self.weights, classes)
        chosen.bias = self.bias[classes]
        return chosen
