from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto import reference
from fastproto.backends import cpp, forced, pick
from fastproto.eager import segment_pool as eager
from fastproto.eager import small_calls
from fastproto.ops.core.integers import as_integer, cpu_slots, slots_for
from fastproto.ops.core.op import Op, check_call, is_direct, is_small_call, register_composite
from fastproto.ops.core.signature import Input, Signature
from fastproto.ops.core.trial import Trial
from fastproto.ops.labelled_rows import LABELS, SLOTS, check_labels, sort_rows
from fastproto.reference.by_class import POOL_REDUCTIONS, check_choice

_MOST_UNSORTED = 1 << 16  # numbers in the sums of all classes


def _formula(x: Tensor, labels: Tensor, slots: Tensor, reduce: str) -> Tensor:
    return reference.segment_pool(x, labels, slots.shape[-1], reduce)


def _needs_no_sort(pooled: Tensor, reduce: str) -> bool:
    """Whether all classes' sums stay in the cache, so that the rows can be taken in their own order."""
    shape = pooled.shape
    return reduce != "max" and shape[-2] * shape[-1] <= _MOST_UNSORTED


def _forward_cpp(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> None:
    x, labels, slots, reduce = args
    if _needs_no_sort(outputs[0], reduce):
        return cpp.launch("segment_sums.forward", (x, labels, labels if reduce == "mean" else None, *outputs))
    inputs = x, *sort_rows(labels, slots.shape[-1])
    if reduce == "max":
        cpp.launch("segment_pool.maxima", (*inputs, *outputs))
    else:
        places = torch.arange(x.shape[-2], device=x.device)
        cpp.launch("segment_pool.sums", (*inputs, places, *outputs), float(reduce == "mean"))


def _backward_cpp(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: None) -> list[Tensor]:
    x, labels, slots, reduce = args
    (grad,) = grads
    grad_x = x.new_empty(*x.shape)
    if _needs_no_sort(grad, reduce):
        cpp.launch("segment_sums.backward", (grad, labels, labels if reduce == "mean" else None, grad_x))
        return [grad_x]
    of_maximum_and_sum = (grad, None) if reduce == "max" else (None, grad)
    operands = x, *sort_rows(labels, slots.shape[-1]), *of_maximum_and_sum, grad_x
    cpp.launch("segment_pool.backward", operands, float(reduce == "mean"))
    return [grad_x]


_INPUTS = (Input("x", "S D"), LABELS)
_SIGNATURE = Signature("segment_pool", _INPUTS, ())
OP = Op(
    Signature(
        "_segment_pool",
        (*_INPUTS, SLOTS),
        ("N D",),
        options="str reduce",
        check_values=lambda args: check_labels("segment_pool", args[1], args[2].shape[-1]),
    ),
    _formula,
    eager=eager.PASSES,
    trial=Trial({"S": 300, "N": 4}),
    cpp_forward=_forward_cpp,
    cpp_backward=_backward_cpp,
)


def segment_pool(x: Tensor, labels: Tensor, classes: int, reduce: str = "mean") -> Tensor:
    """The mean, sum or maximum of each class's rows, without padding. The first of equal maxima gets the gradient.

    It may keep an integer for each row, to sort the rows by label.

    Args:
        x: (..., S, D).
        labels: (..., S), integers below `classes`. A negative label drops its row. One that is too large raises
            `ValueError` on the CPU, and fails a device assertion on a GPU.
        classes: N.
        reduce: "mean", "sum" or "max".

    Returns:
        (..., N, D); zeros for a class with no row.
    """
    is_for_cpp = is_direct((x, labels)) and _SIGNATURE.plan((x, labels)).device_type == "cpu"
    is_for_cpp = is_for_cpp and pick("cpu", forced.get()) == "cpp"
    if not is_for_cpp:
        check_call(_SIGNATURE, (x, labels))
    check_choice("segment_pool", "reduce", reduce, POOL_REDUCTIONS)
    classes = as_integer("segment_pool", "classes", classes, least=0)
    labels = labels if labels.dtype == torch.int64 else labels.long()
    if is_for_cpp:
        return OP.directly(x, labels, cpu_slots(classes), reduce)
    is_one_set = x.dim() == 2 and labels.dim() == 1
    if (
        reduce != "max"
        and is_one_set
        and is_small_call((x, labels), x.numel())
        and x.shape[0] <= small_calls.LONGEST_SUM
    ):
        check_labels("segment_pool", labels, classes)
        return small_calls.segment_pool(x, labels, classes, reduce)
    return OP(x, labels, slots_for(classes, x), reduce)


register_composite(_SIGNATURE, segment_pool, '(Tensor x, Tensor labels, SymInt classes, str reduce="mean") -> Tensor')
