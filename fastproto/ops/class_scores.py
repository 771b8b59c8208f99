"""Both forms of the support set become labelled rows, and a maximum becomes the sum of the one best.

Making and sorting labels takes longer than a small episode's arithmetic. So for the C++ kernels, a small support set
without a mask has no labels, and those of its shape are kept.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto import reference
from fastproto.backends import cpp
from fastproto.eager import class_scores as eager
from fastproto.eager import small_calls
from fastproto.ops.core.integers import as_integer, cpu_slots, slots_for
from fastproto.ops.core.op import Op, check_call, is_direct, is_small_call, register_composite, runs_cpp
from fastproto.ops.core.signature import Input, Plan, Signature, mask
from fastproto.ops.core.trial import Trial, unless_other_products_serve
from fastproto.ops.labelled_rows import LABELS, SLOTS, check_labels, sort_rows
from fastproto.reference.by_class import METRICS, SCORE_REDUCTIONS, check_choice, flat_shots

# The C++ kernels read the metric's number from a tensor.
METRIC_NUMBERS = {name: torch.tensor([number], device="cpu") for number, name in enumerate(METRICS)}
_MOST_UNLABELLED_SHOTS = 4096


@functools.lru_cache(maxsize=64)
def _even_classes(shots: int, classes: int) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """For classes of one size that follow each other: each row's label and place in its class, and `sort_rows`."""
    order = torch.arange(shots, device="cpu")
    size = shots // classes
    return order // size, order % size, (order, order[::size], order[::size] + size)


def _formula(
    query: Tensor, shots: Tensor, labels: Tensor | None, slots: Tensor, scale: float, metric: str, reduce: str, k: int
) -> Tensor:
    classes = slots.shape[-1]
    if labels is None:
        shots = shots.unflatten(-2, (classes, -1))
    return reference.class_scores(query, shots, labels, classes=classes, metric=metric, reduce=reduce, k=k, scale=scale)


def _forward_cpp(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> Tensor | None:
    """For each class and query, backward gets the k winning rows, or the largest score and the sum of exponentials.

    The scores of a small episode follow those two, if they are no larger than the inputs.
    """
    query, shots, labels, _, scale, metric, reduce, k = args
    (scores,) = outputs
    *batch, Q, N = scores.shape
    kernel, count, dtype = "class_scores.best", k, torch.int64
    if reduce == "logsumexp":
        kernel, count, dtype = "class_scores.logsumexp", 2, scores.dtype
        if save and labels is None and scores.nbytes * (shots.shape[-2] // N) <= query.nbytes + shots.nbytes:
            count += shots.shape[-2] // N
    saved = scores.new_empty(*batch, N, count, Q, dtype=dtype) if save else None
    rows = _even_classes(shots.shape[-2], N)[2] if labels is None else sort_rows(labels, N)
    cpp.launch(kernel, (query, shots, METRIC_NUMBERS[metric], *rows, cpu_slots(count), scores, saved), scale)
    return saved


def _backward_cpp(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any) -> list[Tensor]:
    query, shots, labels, _, scale, metric, reduce, _ = args
    (grad,) = grads
    places = None
    if labels is None:
        labels, places, _ = _even_classes(shots.shape[-2], grad.shape[-1])
    if saved is None:
        saved = _forward_cpp(args, [grad.new_empty(grad.shape)], save=True)
    grad_query = query.new_empty(query.shape) if needs[0] else None
    grad_shots = shots.new_empty(shots.shape) if needs[1] else None
    inputs = query, shots, METRIC_NUMBERS[metric], saved, grad
    if reduce == "logsumexp":
        cpp.launch("class_scores.logsumexp_gradients", (*inputs, labels, places, grad_query, grad_shots), scale)
    else:
        if needs[0]:
            cpp.launch("class_scores.best_query_gradient", (*inputs, grad_query), scale)
        if needs[1]:
            rows = torch.arange(shots.shape[-2], device=shots.device)
            cpp.launch("class_scores.best_shot_gradient", (*inputs, labels, rows, grad_shots), scale)
    return [x for x in (grad_query, grad_shots) if x is not None]


def _check_labels(args: Sequence[Any]) -> None:
    if args[2] is not None:
        check_labels("class_scores", args[2], args[3].shape[-1])


def _needs_bfloat16(dtype: torch.dtype, tf32: bool, options: Sequence[Any]) -> bool:
    metric, reduce, _ = options
    if metric == "sqdist":  # the nearest shots are screened by such products
        return reduce != "logsumexp"
    return unless_other_products_serve(dtype, tf32, options)


def _is_decided(args: Sequence[Any], tolerance: float) -> Tensor | bool:
    """Whether a class's last winner is well ahead of its next shot."""
    query, _, _, slots, *_, reduce, k = args
    if reduce == "logsumexp":
        return True
    fewer, usual, more = (query.new_zeros(*query.shape[:-1], len(slots)) for _ in range(3))
    for count, totals in enumerate([fewer, usual, more], k - 1):
        if count:
            eager.PASSES.forward([*args[:-1], count], [totals], False)
    last = (usual - fewer).nan_to_num(0, 0, 0)
    # A sum of many rounded products is far more exact than any one of them.
    return (more == usual) | ((last - (more - usual)).abs() > tolerance / 4 * last.abs().max())


_QUERY = Input("query", "Q D")
_PADDED = Signature("class_scores", (_QUERY, Input("support", "N K D"), mask("support_mask", "N K")), ("Q N K",))
_FLAT = Signature("class_scores", (_QUERY, Input("support", "S D"), LABELS, mask("support_mask", "S")), ("Q S",))
OP = Op(
    Signature(
        "_class_scores",
        (*_FLAT.inputs[:2], dataclasses.replace(LABELS, optional=True), SLOTS),
        ("Q N",),
        widens=True,
        options="float scale, str metric, str reduce, SymInt k",
        check_values=_check_labels,
    ),
    _formula,
    eager=eager.PASSES,
    trial=Trial(
        {"Q": 130, "S": 280, "N": 4},
        tf32_switch="matmul",
        needs_bfloat16=_needs_bfloat16,
        is_decided=_is_decided,
    ),
    cpp_forward=_forward_cpp,
    cpp_backward=_backward_cpp,
)


def _pairs(plan: Plan) -> int:
    """Of a query and a shot. The two public signatures have those as their result."""
    return math.prod(plan.shapes[0])


def _needs_no_labels(query: Tensor, support: Tensor) -> bool:
    """A traced graph gets labels, since it may run on any back end."""
    if not is_direct((query, support)):
        return False
    return runs_cpp(query) and 0 < support.shape[-3] * support.shape[-2] <= _MOST_UNLABELLED_SHOTS


def checked_options(owner: str, metric: str, reduce: str, k: int, scale: float) -> int:
    """Raises unless `class_scores` takes these. Returns k as an int."""
    check_choice(owner, "metric", metric, METRICS)
    check_choice(owner, "reduce", reduce, SCORE_REDUCTIONS)
    if not isinstance(scale, (float, torch.SymFloat, numbers.Real)):
        raise TypeError(
            f"{owner}: scale must be a number, got {type(scale).__name__}; for a learned scale, "
            "multiply the queries of a dot product by it, or the result of a maximum or a top k"
        )
    return as_integer(owner, "k", k, least=1)


def class_scores(
    query: Tensor,
    support: Tensor,
    labels: Tensor | None = None,
    support_mask: Tensor | None = None,
    *,
    classes: int | None = None,
    metric: str = "dot",
    reduce: str = "max",
    k: int = 1,
    scale: float = 1.0,
) -> Tensor:
    """Compares each query with every shot, and reduces scale · similarity within each class. No Q × S matrix is stored.

    At 5-way with single vectors, it gains little or nothing over one matrix product.

    It keeps an integer for each row, and for backward k winners or two sums for each result. On a GPU, the backward
    pass of "cosine" and "logsumexp" also copies the inputs. The `torch` back end holds at least one query's scores, and
    copies shots that it must normalise or widen.

    Args:
        query: (..., Q, D).
        support: (..., N, K, D); or, with labels, the rows (..., S, D).
        labels: (..., S), integers below `classes`. A negative label drops its row. One that is too large raises
            `ValueError` on the CPU, and fails a device assertion on a GPU.
        support_mask: (..., N, K), or (..., S) with labels; bool or integer, and non-zero keeps a shot.
        classes: N. With labels it is by default the largest label plus 1. Finding that waits for a GPU, and breaks
            the graph of `torch.compile`.
        metric: "dot"; "cosine", which is 0 for a zero vector; or "sqdist", which is minus the squared distance.
        reduce: "max"; "topk", the sum of the k best; or "logsumexp". The first of equal shots gets the gradient.
        k: for "topk" alone. A class with fewer shots sums those that it has.
        scale: multiplies each similarity before the reduction.

    Returns:
        (..., Q, N), with −inf for a class that has no shot; float32 for half-precision inputs.
    """
    if labels is None:
        plan = check_call(_PADDED, (query, support, support_mask))
    else:
        plan = check_call(_FLAT, (query, support, labels, support_mask))
    k = checked_options("class_scores", metric, reduce, k, scale)
    if classes is not None:
        classes = as_integer("class_scores", "classes", classes, least=0)
        if labels is None and classes != support.shape[-3]:
            raise ValueError(f"class_scores: classes must be {support.shape[-3]} as in support, got {classes}")
    k = torch.sym_min(k, support.shape[-2]) if reduce == "topk" else 1
    if labels is None and support_mask is None and _needs_no_labels(query, support):
        slots = cpu_slots(plan.sizes["N"])
        return OP.directly(query, support.flatten(-3, -2), None, slots, float(scale), metric, reduce, k)
    if labels is None and is_small_call((query, support, support_mask), _pairs(plan) * query.shape[-1]):
        return small_calls.class_scores(query, support, support_mask, float(scale), metric, reduce, k)
    shots, labels, classes = flat_shots(support, labels, support_mask, classes)
    numbers_a_pair = query.shape[-1] + classes
    if is_small_call((query, shots, labels), _pairs(plan) * numbers_a_pair) and classes and not plan.empty:
        check_labels("class_scores", labels, classes)
        return small_calls.labelled_class_scores(query, shots, labels, classes, float(scale), metric, reduce, k)
    return OP(query, shots, labels, slots_for(classes, query), float(scale), metric, reduce, k)


register_composite(
    _FLAT,
    class_scores,
    "(Tensor query, Tensor support, Tensor? labels=None, Tensor? support_mask=None, *, SymInt? classes=None, "
    'str metric="dot", str reduce="max", SymInt k=1, float scale=1.0) -> Tensor',
)
