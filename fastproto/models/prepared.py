"""A prepared support set, and its search in bounded memory."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastproto.devices import chunk_size
from fastproto.models.checks import check_features

_NUMBERS_AT_ONCE = 1 << 23  # that `topk` holds
_GATHERED_AT_ONCE = 1 << 20  # and that `pairs` does


class PreparedClasses(ABC):
    """A support set, with all the work that depends on it alone already done."""

    count: int  # N
    shots: int = 1  # the numbers that scoring takes for each query and class
    shot_numbers: int = 0  # about what `select` copies for a class; 0 if the support has leading dimensions

    @abstractmethod
    def __call__(self, query: Any) -> Tensor:
        """The logits, (..., Q, N). A class with no shot gets −inf."""

    @abstractmethod
    def attention(self, query: Any) -> Tensor:
        """Each shot's weight in the prototype that each query sees, (..., Q, N, K)."""

    def topk(self, query: Any, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k best logits and their classes, best first: two tensors (..., Q, k). The lowest class wins a tie.

        Memory does not grow with Q × N.
        """
        if not 1 <= k <= self.count:
            raise ValueError(f"k must be from 1 to the number of classes, {self.count}; got {k}")
        return self.search(query, k)

    def search(self, query: Any, k: int) -> tuple[Tensor, Tensor]:
        """`topk`, by scoring every class for a few queries at a time."""

        def best(part: Any) -> tuple[Tensor, Tensor]:
            return best_of(self(part), k)

        numbers = chunk_size(_NUMBERS_AT_ONCE, device_of(query))
        parts = list(self.split(query, max(1, numbers // (self.count * self.shots))))
        if len(parts) == 1:
            return best(parts[0])
        if torch.is_grad_enabled() and not self.shot_numbers:  # autograd would keep every part's scores
            logits, classes = zip(*(checkpoint(best, part, use_reentrant=False) for part in parts), strict=True)
            return torch.cat(logits, -2), torch.cat(classes, -2)
        return self.with_gradient(query, *joined(best, parts))

    def with_gradient(self, query: Any, logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Gives logits that were found without autograd their gradient, by scoring their classes again."""
        if not torch.is_grad_enabled():
            return logits, classes
        flat = map_query(lambda x: x.flatten(0, classes.dim() - 2), query)
        rows = torch.arange(classes.numel(), device=classes.device) // classes.shape[-1]
        again = self.pairs(flat, rows, classes.flatten()).view_as(logits).nan_to_num(0, 0, 0)
        return logits + (again - again.detach()), classes

    def pairs(self, query: Any, rows: Tensor, classes: Tensor) -> Tensor:
        """The logit of query `rows[i]` for the class `classes[i]`, where `select` can be used."""

        def score(rows: Tensor, classes: Tensor) -> Tensor:
            return self.select(classes[:, None])(map_query(lambda x: rows_of(x, rows[:, None]), query)).flatten()

        size = max(1, chunk_size(_GATHERED_AT_ONCE, rows.device) // max(1, self.shot_numbers))
        run = functools.partial(checkpoint, score, use_reentrant=False) if torch.is_grad_enabled() else score
        return torch.cat(list(map(run, rows.split(size), classes.split(size))))

    def split(self, query: Any, size: int) -> Any:
        check_features("query", query, None)
        return query.split(size, -2)

    def select(self, classes: Tensor) -> "PreparedClasses":
        """Of a support set with no leading dimensions: a batch (P) of support sets that hold the classes (P, M)."""
        raise NotImplementedError(f"{type(self).__name__} cannot select classes")


def best_of(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`, with ties in a fixed order."""
    if k == 1:
        values, places = logits.max(-1, keepdim=True)
        return values, places
    if logits.is_cpu and not torch.compiler.is_compiling():  # a sort is several times slower, so only ties get one
        values, places = logits.topk(min(k + 1, logits.shape[-1]))
        tied = ~(values[..., :-1] > values[..., 1:]).all(-1)
        places = places[..., :k].clone()
        places[tied] = logits[tied].argsort(dim=-1, descending=True, stable=True)[..., :k]
    else:
        places = logits.argsort(dim=-1, descending=True, stable=True)[..., :k].clone()
    return logits.gather(-1, places), places


@torch.no_grad()
def joined(best: Callable[[Any], tuple[Tensor, Tensor]], parts: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The results for several runs of queries, of which the first is the longest, as one.

    They go straight to their places: small tensors that outlive the large ones would keep malloc from reusing those.
    """
    results, end = list[Tensor](), 0
    for part in parts:
        found = best(part)
        results = results or [x.new_empty(*x.shape[:-2], len(parts) * x.shape[-2], x.shape[-1]) for x in found]
        start, end = end, end + found[0].shape[-2]
        results[0][..., start:end, :], results[1][..., start:end, :] = found
        del found
    return results[0][..., :end, :].contiguous(), results[1][..., :end, :].contiguous()


def numbers_of_a_class(support: Tensor, *others: tuple[Tensor | None, int]) -> int:
    """For `shot_numbers`, from the support (..., N, K, D) and other tensors with the ranks that they have unbatched."""
    alone = all(x is None or x.dim() == rank for x, rank in [(support, 3), *others])
    return support.shape[-2] * support.shape[-1] if alone else 0


def map_query(function: Callable[[Tensor], Tensor], query: Any) -> Any:
    """Queries are a tensor, or a named tuple of tensors."""
    return function(query) if isinstance(query, Tensor) else type(query)(*map(function, query))


def device_of(query: Any) -> torch.device:
    """Of a tensor or a named tuple of tensors. Anything else is left for `split` to refuse."""
    first = query[0] if isinstance(query, tuple) and query else query
    return first.device if isinstance(first, Tensor) else torch.device("cpu")


def rows_of(x: Tensor, index: Tensor) -> Tensor:
    """x[index], several times faster."""
    return x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:])
