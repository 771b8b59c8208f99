"""The table of cases that drives every op on every back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import fastproto

Sizes = dict[str, int]
Function = Callable[..., Any]

CLASSES = 4  # of labelled rows; the last has none
SEGMENTS = 3


@dataclass(frozen=True)
class Spec:
    """`args` gives each argument's trailing dimensions. A leading ? marks an optional one, ! a mask, and # labels.

    `layer` names the arguments that take no leading dimensions. W stands for 4D, V for a window of 2R + 1, U for one
    of 2R + 2, and P for the segments or a query's tokens, which are 3 unless the sizes say otherwise. An op with
    several rows has a `variant` in each, which may set its `options`.
    """

    name: str
    args: dict[str, str]
    sizes: list[Sizes]  # small enough for the interpreter; the first is the usual case
    large: list[Sizes]  # several tiles along every axis
    layer: tuple[str, ...] = ()
    variant: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.name}:{self.variant}" if self.variant else self.name

    @property
    def op(self) -> Function:
        return self._with_options(getattr(fastproto, self.name))

    @property
    def formula(self) -> Function:
        return self._with_options(getattr(fastproto.reference, self.name))

    def _with_options(self, function: Function) -> Function:
        def call(*args: Any, **named: Any) -> Any:
            return function(**dict(zip(self.args, args, strict=False)), **named, **self.options)

        return call if self.options else function

    @property
    def axes(self) -> list[str]:
        return list(self.sizes[0])

    def make(
        self,
        sizes: Sizes | None = None,
        batch: Any = (),
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
        optional: bool = True,
        mean: float = 0.0,
    ) -> list[Any]:
        """Random arguments. `batch` is the leading shape of all of them, or a list with one for each."""
        sizes = sizes or self.sizes[0]
        batches = batch if isinstance(batch, list) else [batch] * len(self.args)
        reach = sizes.get("R", 0)
        sizes = {"P": SEGMENTS, **sizes, "W": 4 * sizes["D"], "V": 2 * reach + 1, "U": 2 * reach + 2}
        values: list[Any] = []
        for (name, dims), leading in zip(self.args.items(), batches, strict=True):
            shape = (*(() if name in self.layer else leading), *(sizes[dim] for dim in dims.lstrip("?!#")))
            if dims[0] in "?!" and not optional and name != "pool_mask":
                values.append(None)
            elif dims[0] == "!":
                values.append((torch.rand(shape) < 0.7).to(device))
            elif dims[0] == "#":
                values.append(torch.randint(-1, CLASSES - 1, shape).to(device))
            elif name in self.layer:  # of a size that does not saturate tanh
                values.append((torch.randn(shape, dtype=torch.float64) / max(sizes["W"], 1) ** 0.5).to(device, dtype))
            else:
                values.append((torch.randn(shape, dtype=torch.float64) + mean).to(device, dtype))
        return values

    def tiny(self) -> Sizes:
        """Sizes for finite differences."""
        return {axis: 2 + i % 2 for i, axis in enumerate(self.axes)}


class Search(Spec):
    """The search is tested as a function that returns the distances of the three nearest classes."""

    @staticmethod
    def distances(search: Function) -> Function:
        def run(query: Tensor, prototypes: Tensor, feature_scores: Tensor | None = None) -> Tensor:
            k = min(3, prototypes.shape[-2]) if getattr(prototypes, "ndim", 0) > 1 else 1
            return search(query, prototypes, k, feature_scores)[0]

        return run

    op = property(lambda self: self.distances(fastproto.nearest_prototypes))
    formula = property(lambda self: self.distances(fastproto.reference.nearest_prototypes))


def grid(axes: str, *rows: tuple[int, ...]) -> list[Sizes]:
    return [dict(zip(axes, row, strict=True)) for row in rows]


def pool(name: str) -> Spec:
    sizes = grid("TD", (7, 19), (1, 1), (40, 230), (3, 768), (2, 1024), (150, 5))
    return Spec(name, {"x": "TD", "mask": "!T"}, sizes, grid("TD", (300, 2100), (70_000, 9)))


def class_scores(variant: str, **options: Any) -> Spec:
    return Spec(
        "class_scores",
        {"query": "QD", "support": "NKD", "support_mask": "!NK"},
        grid("QNKD", (5, 3, 4, 19), (1, 1, 1, 2), (11, 9, 20, 9), (3, 2, 5, 230), (2, 1, 3, 1024)),
        grid("QNKD", (530, 9, 23, 30), (9, 3, 300, 1100), (1, 20_000, 2, 9), (20_000, 1, 3, 9)),
        variant=variant,
        options=options,
    )


def segment_pool(reduce: str) -> Spec:
    return Spec(
        "segment_pool",
        {"x": "TD", "labels": "#T"},
        grid("TD", (13, 19), (1, 1), (40, 230), (5, 1024), (300, 5)),
        grid("TD", (300, 2100), (70_000, 9)),
        variant=reduce,
        options={"classes": CLASSES, "reduce": reduce},
    )


SPECS = [
    pool("masked_max_pool"),
    pool("masked_avg_pool"),
    pool("masked_max_avg_pool"),
    Spec(
        "weighted_sqdist",
        {"query": "QD", "prototypes": "ND", "feature_scores": "?ND"},
        grid("QND", (7, 5, 19), (1, 1, 1), (19, 11, 40), (5, 5, 230), (2, 1, 768), (1, 2, 1024), (140, 1, 3)),
        grid("QND", (270, 263, 70), (21, 35, 2100), (1, 40_000, 17), (40_000, 2, 17)),
    ),
    Search(
        "nearest_prototypes",
        {"query": "QD", "prototypes": "ND", "feature_scores": "?ND"},
        grid("QND", (7, 5, 19), (1, 1, 1), (19, 11, 40), (2, 4, 230), (2, 1, 768), (1, 2, 1024), (2, 140, 3)),
        grid("QND", (270, 263, 70), (21, 35, 2100), (1, 40_001, 17), (40_000, 2, 17)),
    ),
    Spec(
        "instance_scores",
        {"query": "QD", "support": "NKD"},
        grid("QNKD", (5, 3, 2, 19), (1, 1, 1, 1), (11, 3, 5, 40), (3, 2, 2, 230), (1, 1, 2, 768), (2, 1, 1, 1024)),
        grid("QNKD", (135, 29, 5, 70), (9, 3, 70, 600), (1, 20_000, 2, 9), (20_000, 1, 2, 9)),
    ),
    Spec(
        "attended_sqdist",
        {"query": "QD", "support": "NKD", "logits": "QNK", "feature_scores": "?ND", "support_mask": "!NK"},
        grid("QNKD", (5, 3, 4, 19), (1, 1, 1, 1), (11, 2, 10, 9), (3, 2, 5, 230), (1, 1, 2, 768), (2, 1, 3, 1024)),
        grid("QNKD", (71, 135, 5, 30), (9, 3, 70, 1100), (1, 20_000, 2, 9), (20_000, 1, 2, 9), (37, 1, 600, 150)),
    ),
    Spec(
        "attention_pool",
        {"x": "TD", "logits": "T", "mask": "!T"},
        pool("").sizes,
        grid("TD", (300, 2100), (70_000, 9)),
    ),
    Spec(
        "cross_attention",
        {"query": "AD", "support": "BD", "query_mask": "!A", "support_mask": "!B"},
        grid("ABD", (7, 21, 19), (1, 1, 1), (70, 67, 5), (18, 5, 230), (2, 3, 768), (3, 2, 1024)),
        grid("ABD", (40, 200, 200), (2500, 3100, 9), (1, 5000, 17), (5000, 3, 17), (150, 130, 1100)),
    ),
    Spec(
        "multi_cross_scores",
        {"query": "QD", "support": "NKD", "weight": "HW", "bias": "?H"},
        grid(
            "QNKDH",
            (3, 4, 2, 19, 5),
            (1, 1, 1, 1, 1),
            (2, 7, 5, 9, 70),
            (1, 2, 2, 230, 3),
            (1, 1, 2, 768, 2),
            (1, 1, 1, 1024, 2),
        ),
        grid(
            "QNKDH",
            (70, 27, 5, 30, 37),
            (5, 2, 130, 7, 300),
            (3, 4, 3, 600, 270),
            (1, 9000, 2, 5, 3),
            (20_000, 1, 1, 5, 3),
        ),
        layer=("weight", "bias"),
    ),
    Spec(
        "conv_max_pool",
        {"x": "TE", "weight": "DEV", "bias": "?D", "mask": "!T"},
        grid("TEDR", (7, 5, 19, 1), (1, 1, 1, 0), (40, 60, 230, 1), (2, 9, 768, 3), (3, 1024, 5, 0), (150, 3, 5, 2)),
        grid("TEDR", (130, 70, 600, 1), (70_000, 3, 9, 1), (20, 1100, 70, 2)),
        layer=("weight", "bias"),
    ),
    Spec(
        "conv_max_pool",
        {"x": "TE", "weight": "DEU", "bias": "?D", "mask": "!T", "pool_mask": "!PT"},
        grid("TEDR", (7, 5, 19, 0), (1, 1, 1, 0), (40, 60, 70, 1), (150, 3, 5, 2)),
        grid("TEDR", (130, 70, 600, 0), (7000, 3, 9, 1)),
        layer=("weight", "bias"),
        variant="segments",
    ),
    class_scores("topk", metric="cosine", reduce="topk", k=2, scale=3.0),
    class_scores("logsumexp", metric="dot", reduce="logsumexp", scale=0.3),
    Spec(
        "class_scores",
        {"query": "QD", "support": "TD", "labels": "#T"},
        grid("QTD", (5, 13, 19), (1, 1, 1), (3, 150, 5), (3, 9, 230), (2, 5, 1024)),
        grid("QTD", (530, 400, 30), (9, 700, 1100), (1, 40_000, 9), (20_000, 7, 9)),
        variant="max",
        options={"classes": CLASSES, "metric": "sqdist"},
    ),
    segment_pool("mean"),
    segment_pool("max"),
    Spec(
        "maxsim",
        {"query": "QPD", "support": "NKD", "query_mask": "!QP", "support_mask": "!NK"},
        grid("QNKD", (3, 2, 4, 19), (1, 1, 1, 1))
        + grid("QNKDP", (2, 2, 70, 9, 40), (2, 3, 5, 230, 7), (2, 1, 3, 1024, 2)),
        grid("QNKDP", (40, 9, 23, 30, 17), (2, 2, 300, 1100, 270), (1, 9000, 2, 9, 2), (9000, 1, 3, 9, 2)),
    ),
]
BY_TITLE = {spec.title: spec for spec in SPECS}
