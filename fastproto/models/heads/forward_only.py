"""Prepared classes for a head or a model that has only `forward`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastproto.models.batches import Batch, first_tensor, split_batch, tensors_of, with_tensors
from fastproto.models.explanation import Explanation
from fastproto.models.heads.prepared import PreparedClasses


class ForwardClasses(PreparedClasses):
    """Keeps the support set, and calls `forward(support, query, mask)` for each batch of queries.

    Nothing is assumed of `forward`. It always sees all classes, since one's logit may depend on the others. Unless it
    `takes_leading_dimensions`, it sees one episode at a time: code written for (N, K, D) can run on (B, N, K, D)
    without an error and give nonsense.
    """

    def __init__(
        self, forward: Callable[..., Tensor], support: Batch, mask: Tensor | None, takes_leading_dimensions: bool
    ) -> None:
        super().__init__(first_tensor(support), mask)
        self.forward = forward
        self.support = support
        self.mask = mask
        self.takes_leading_dimensions = takes_leading_dimensions
        self.numbers_per_pair = max(1, first_tensor(support).shape[-2:].numel())  # it may expand over all pairs

    def __call__(self, query: Batch) -> Tensor:
        query_shape = first_tensor(query).shape
        leading = torch.broadcast_shapes(self.kept.shape[:-2], query_shape[:-2])
        if self.takes_leading_dimensions or not leading:
            logits = self._checked_forward(self.support, query, self.mask, (*leading, query_shape[-2], self.count))
        else:
            supports = _episodes(self.support, first_tensor(self.support).dim() - 3, leading)
            queries = _episodes(query, len(query_shape) - 2, leading)
            masks = [None] * len(queries) if self.mask is None else _episodes(self.mask, self.mask.dim() - 2, leading)
            episodes = zip(supports, queries, masks, strict=True)
            each = [self._checked_forward(*episode, (query_shape[-2], self.count)) for episode in episodes]
            logits = torch.stack(each).unflatten(0, leading)
        return logits if self.mask is None else torch.where(self.kept.any(-1).unsqueeze(-2), logits, -math.inf)

    def _checked_forward(self, support: Batch, query: Batch, mask: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        logits = self.forward(support, query, mask)
        if not isinstance(logits, Tensor) or logits.shape != shape:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"forward must give a logit for each query and class, of shape {shape}; got {got}")
        return logits

    def explain(self, query: Batch) -> Explanation:
        return Explanation(self(query))

    def attention(self, query: Batch) -> Tensor:
        return super().attention(first_tensor(query))

    def split(self, query: Batch, size: int) -> list[Batch]:
        return split_batch(query, size, first_tensor(query).dim() - 2)


def _episodes(batch: Batch, own_leading_dims: int, leading: torch.Size) -> list[Batch]:
    """The batch's part for each episode, once its leading dimensions are broadcast to `leading`."""
    whole = [x.expand(*leading, *x.shape[own_leading_dims:]).flatten(0, len(leading) - 1) for x in tensors_of(batch)]
    return [with_tensors(batch, parts) for parts in zip(*(x.unbind() for x in whole), strict=True)]
