"""What the heads for feature maps share."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from fastproto.devices import chunk_size
from fastproto.models.explanation import Explanation
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.core.op import check_call
from fastproto.ops.core.signature import Input, Signature, mask

_SUPPORT = (Input("support", "N K T D"), mask("support_mask", "N K"))
_PREPARE = Signature("head", _SUPPORT, ())
_SCORE = Signature("head", (*_SUPPORT, Input("query", "Q Tq D")), ())
_NUMBERS_AT_ONCE = 1 << 21


class MapClasses(PreparedClasses):
    """A support set of maps, (..., N, K, T, D). Its queries are (..., Q, T, D), where T may differ from the shots'."""

    def __init__(self, support: Tensor, support_mask: Tensor | None) -> None:
        check_call(_PREPARE, (support, support_mask))
        if 0 in support.shape[-2:]:
            raise ValueError(f"head: a map needs a position and a feature; support has shape {tuple(support.shape)}")
        super().__init__(support[..., 0, :], support_mask)
        self.is_masked = support_mask is not None or support.shape[-3] == 0
        self.support = torch.where(self.kept[..., None, None], support, 0) if self.is_masked else support

    @abstractmethod
    def scores(self, query: Tensor) -> Tensor:
        """The logits of a few queries. Those of a class with no shot may be anything, and get no gradient."""

    def __call__(self, query: Tensor) -> Tensor:
        check_call(_SCORE, (self.support, None, query))
        for_each_query = self.kept.shape[:-1].numel() * self.numbers_per_pair
        size = max(1, chunk_size(_NUMBERS_AT_ONCE, query.device) // max(1, for_each_query))
        keeps_all_chunks = query.requires_grad and torch.is_grad_enabled()
        with without_autocast(query):
            if query.shape[-3] <= size or keeps_all_chunks:
                logits = self.scores(query)
            else:
                logits = torch.cat([self.scores(some) for some in self.split(query, size)], -2)
        return torch.where(self.kept.any(-1).unsqueeze(-2), logits, -math.inf) if self.is_masked else logits

    def attention(self, query: Tensor) -> Tensor:
        return super().attention(query[..., 0, :])

    def explain(self, query: Tensor) -> Explanation:
        return Explanation(self(query))

    def split(self, query: Tensor, size: int) -> tuple[Tensor, ...]:
        return query.split(size, -3)


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
