"""A prepared support set, and its search in bounded memory."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastproto.devices import chunk_size
from fastproto.models.batches import first_tensor, map_tensors, select_rows
from fastproto.models.explanation import Explanation
from fastproto.models.search.topk import best_of, search_chunks

_NUMBERS_AT_ONCE = 1 << 23  # that `topk` holds
_GATHERED_AT_ONCE = 1 << 20  # that `pairs` holds


class PreparedClasses(ABC):
    """A support set, with all the work that depends on it alone already done. A subclass needs only `__call__`."""

    count: int  # N
    kept: Tensor  # (..., N, K), true for each shot that is not masked
    numbers_per_pair = 1  # that scoring holds for each query and class
    numbers_per_class = 0  # that `select` copies, roughly; 0 where it cannot be used
    transductive = False  # whether `topk` must score all its queries at once

    def __init__(self, support: Tensor | None = None, support_mask: Tensor | None = None) -> None:
        """From the support (..., N, K, D) and its mask. Without them, a subclass sets `count` and has `attention`."""
        if support is not None:
            self.count = support.shape[-3]
            self.kept = kept_shots(support, support_mask)

    @abstractmethod
    def __call__(self, query: Any) -> Tensor:
        """The logits, (..., Q, N). A class with no shot gets −inf."""

    def attention(self, query: Any) -> Tensor:
        """Each shot's weight in the prototype that each query sees, (..., Q, N, K). By default they are equal."""
        weights = self.kept.unsqueeze(-3).to(torch.promote_types(query.dtype, torch.float32))
        for_each_query = weights.new_zeros(*query.shape[:-1], 1, 1)
        return weights / weights.sum(-1, keepdim=True).clamp(min=1) + for_each_query

    def explain(self, query: Any) -> Explanation:
        """Instance weights are given if the class has an `attention` of its own."""
        has_attention = type(self).attention is not PreparedClasses.attention
        return Explanation(self(query), instance=self.attention(query) if has_attention else None)

    def topk(self, query: Any, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k best logits and their classes, best first: two tensors (..., Q, k). The lowest class wins a tie.

        Memory does not grow with Q × N, unless the classes are `transductive`.
        """
        if not 1 <= k <= self.count:
            raise ValueError(f"k must be from 1 to the number of classes, {self.count}; got {k}")
        if not isinstance(query, tuple | dict):
            check_features("query", query, None)
        return best_of(self(query), k) if self.transductive else self.search(query, k)

    def search(self, query: Any, k: int) -> tuple[Tensor, Tensor]:
        """`topk`, by scoring every class for a few queries at a time."""

        def best(chunk: Any) -> tuple[Tensor, Tensor]:
            return best_of(self(chunk), k)

        numbers = chunk_size(_NUMBERS_AT_ONCE, first_tensor(query).device)
        chunks = list(self.split(query, max(1, numbers // (self.count * self.numbers_per_pair))))
        if len(chunks) == 1:
            return best(chunks[0])
        if torch.is_grad_enabled() and not self.numbers_per_class:  # autograd would keep every chunk's scores
            logits, classes = zip(*(checkpoint(best, chunk, use_reentrant=False) for chunk in chunks), strict=True)
            return torch.cat(logits, -2), torch.cat(classes, -2)
        return self.with_gradient(query, *search_chunks(best, chunks))

    def with_gradient(self, query: Any, logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Gives logits that were found without autograd their gradient, by scoring their classes again."""
        if not torch.is_grad_enabled():
            return logits, classes
        flat = map_tensors(lambda x: x.flatten(0, classes.dim() - 2), query)
        rows = torch.arange(classes.numel(), device=classes.device) // classes.shape[-1]
        again = self.pairs(flat, rows, classes.flatten()).view_as(logits).nan_to_num(0, 0, 0)
        return logits + (again - again.detach()), classes

    def pairs(self, query: Any, rows: Tensor, classes: Tensor) -> Tensor:
        """The logit of query `rows[i]` for the class `classes[i]`. It needs `select`."""

        def score(rows: Tensor, classes: Tensor) -> Tensor:
            return self.select(classes[:, None])(select_rows(query, rows[:, None])).flatten()

        size = max(1, chunk_size(_GATHERED_AT_ONCE, rows.device) // max(1, self.numbers_per_class))
        run = functools.partial(checkpoint, score, use_reentrant=False) if torch.is_grad_enabled() else score
        return torch.cat(list(map(run, rows.split(size), classes.split(size))))

    def split(self, query: Any, size: int) -> Any:
        """Chunks of at most `size` queries."""
        return query.split(size, -2)

    @property
    def can_select(self) -> bool:
        return type(self).select is not PreparedClasses.select

    def select(self, classes: Tensor) -> "PreparedClasses":
        """Picks classes (P, M) from a support set with no leading dimensions, as a batch of P sets of M classes.

        It is optional. With it, finding a prediction's `example` need not score every class.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot select classes")


class TransformedQueries(PreparedClasses):
    """Other prepared classes, whose queries first go through `transform`."""

    def __init__(self, classes: PreparedClasses, transform: Callable[[Any], Any]) -> None:
        self.classes = classes
        self.transform = transform
        self.count = classes.count

    def __call__(self, query: Any) -> Tensor:
        return self.classes(self.transform(query))

    def attention(self, query: Any) -> Tensor:
        return self.classes.attention(self.transform(query))

    def explain(self, query: Any) -> Explanation:
        return self.classes.explain(self.transform(query))

    def topk(self, query: Any, k: int = 1) -> tuple[Tensor, Tensor]:
        return self.classes.topk(self.transform(query), k)

    @property
    def can_select(self) -> bool:
        return self.classes.can_select

    def select(self, classes: Tensor) -> PreparedClasses:
        return TransformedQueries(self.classes.select(classes), self.transform)


def kept_shots(support: Tensor, mask: Tensor | None) -> Tensor:
    """The mask as bool, with the leading dimensions of both: (..., N, K)."""
    everything = support.new_ones(support.shape[:-1], dtype=torch.bool)
    return everything if mask is None else everything & mask.bool()


def shot_weights(logits: Tensor, kept: Tensor) -> Tensor:
    """Softmax over the kept shots; zeros for a class that has none."""
    return torch.where(kept, logits, torch.finfo(logits.dtype).min).softmax(-1) * kept


def numbers_per_class(support: Tensor, mask: Tensor | None, feature_scores: Tensor | None) -> int:
    """K × D, or 0 if anything has leading dimensions, since `select` then cannot be used."""
    is_one_set = support.dim() == 3 and all(x is None or x.dim() == 2 for x in (mask, feature_scores))
    return support.shape[-2] * support.shape[-1] if is_one_set else 0


def check_features(name: str, x: Tensor, dim: int | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"head: {name} must be a tensor, got {type(x).__name__}")
    if dim is not None and x.shape[-1:] != (dim,):
        raise ValueError(f"head: {name} must have the head's {dim} features, got shape {tuple(x.shape)}")
