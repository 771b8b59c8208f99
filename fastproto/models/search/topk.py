"""The k best logits, with ties in a fixed order and in bounded memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def best_of(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `logits.topk(k)`, but the lowest index wins a tie."""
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
def search_chunks(search: Callable[[Any], tuple[Tensor, Tensor]], chunks: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Runs `search` on each chunk of queries, and joins the logits and the classes. The first chunk is the longest.

    Results are copied straight to their places. Small tensors that outlive the large ones would keep malloc from
    reusing those.
    """
    joined: list[Tensor] = []
    end = 0
    for chunk in chunks:
        found = search(chunk)
        if not joined:
            joined = [x.new_empty(*x.shape[:-2], len(chunks) * x.shape[-2], x.shape[-1]) for x in found]
        start = end
        end += found[0].shape[-2]
        for whole, part in zip(joined, found, strict=True):
            whole[..., start:end, :] = part
        del found, part
    logits, classes = (whole[..., :end, :].contiguous() for whole in joined)
    return logits, classes
