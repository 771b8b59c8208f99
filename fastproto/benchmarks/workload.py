"""What a benchmarked op consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
Shape = dict[str, int]

SIZES = ("5-way", "20-way", "large", "wide", "long", "narrow", "sweep")
SWEEP = (10, 100, 1000, 10_000)


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: dict[str, Shape]  # by size; those of the sweep over N are named "N=..."
    make: Callable[..., list[Tensor]]  # the arguments, from a shape's sizes
    fused: Function
    plain: Function  # eager, as the papers' code writes it
    algebra: tuple[Function, ...]  # better eager forms; the table shows the fastest
    compiled: tuple[Function, ...]  # the forms given to torch.compile; the table shows the fastest
    flops: Callable[..., float]  # of the forward kernel, from its arguments; an FMA counts as 2
    traffic: Callable[..., float] | None = None  # the bytes that it must move, if not all its inputs and outputs
    exact: Function | None = None  # the form that gives the true results in float64, if not the first of `algebra`
    with_products: tuple[Function, ...] = ()  # the forms that are also timed with other libraries' matrix products
    is_decided: Function | None = None  # for an op that picks winners: the outputs that rounding cannot give another


def shapes(five_way: Shape, twenty_way: Shape, large: Shape) -> dict[str, Shape]:
    """`wide` is a 20-way episode of BERT's vectors."""
    return {"5-way": five_way, "20-way": twenty_way, "large": large, "wide": twenty_way | {"D": 768}}


def sweep(shape: Shape) -> dict[str, Shape]:
    return {f"N={n}": {**shape, "N": n} for n in SWEEP}


def sentence_mask(*leading: int, T: int = 40) -> Tensor:
    """Lengths are uniform from 30 to 90% of T: from 12 to 36 of 40."""
    return torch.arange(T) < torch.randint(max(1, T * 3 // 10), max(1, T * 9 // 10) + 1, (*leading, 1))


def uneven_labels(rows: int, classes: int) -> Tensor:
    """Class 0 has 85% of the rows, as the tag of ordinary words does, and the others share the rest. Shuffled."""
    others = max(rows * 15 // 100, min(rows, 2 * (classes - 1)))
    labels = torch.cat([torch.zeros(rows - others, dtype=torch.int64), 1 + torch.arange(others) % (classes - 1)])
    return labels[torch.randperm(rows)]
