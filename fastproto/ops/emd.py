"""The earth mover's distance. Its one kernel is in C++; where that is missing, the formula calls SciPy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fastproto.backends import cpp
from fastproto.eager.common import Passes, by_formula
from fastproto.ops.core.op import Op, check_call, register_composite
from fastproto.ops.core.signature import Input, Signature
from fastproto.reference import transport
from fastproto.reference.dtypes import wide_dtype

MOST_POINTS = 2048  # on each side of a problem

_INPUTS = (Input("cost", "T S"), Input("row_mass", "T", optional=True), Input("column_mass", "S", optional=True))


def _check_sizes(sizes: Mapping[str, int]) -> str | None:
    if sizes["T"] > MOST_POINTS or sizes["S"] > MOST_POINTS:
        return f"cost may have at most {MOST_POINTS} rows and {MOST_POINTS} columns, got {sizes['T']} by {sizes['S']}"
    return None


def _check_masses(args: Sequence[Any]) -> None:
    for arg, mass in zip(_INPUTS[1:], args[1:], strict=True):
        if mass is not None and not mass.is_meta and (mass < 0).any():
            raise ValueError(f"emd: {arg.name} must not be negative, got {mass[mass < 0][0].item():g}")


def _formula(cost: Tensor, row_mass: Tensor | None, column_mass: Tensor | None) -> Tensor:
    return transport.emd(cost, row_mass, column_mass).unsqueeze(-1)


def _forward(args: Sequence[Any], outputs: Sequence[Tensor], saves: bool) -> list[Tensor | None] | None:
    """Saves each problem's gradients, unless an input that needs one is broadcast: they would be larger than it."""
    problems = outputs[0].numel()
    needs = [saves and x is not None and x.requires_grad for x in args]
    wanted = [(arg, x) for arg, x, need in zip(_INPUTS, args, needs, strict=True) if need]
    if not wanted or any(math.prod(x.shape[: -arg.rank]) < problems for arg, x in wanted):
        _launch(args, None, [outputs[0], None, None, None])
        return None
    saved = [x.new_empty(x.shape, dtype=wide_dtype(x.dtype)) if n else None for x, n in zip(args, needs, strict=True)]
    _launch(args, None, [outputs[0], *saved])
    return saved


def _backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any) -> list[Tensor]:
    """Solves the problems again if nothing was saved."""
    (grad,) = grads
    if saved is None:
        results = [x.new_empty(x.shape) if need else None for x, need in zip(args, needs, strict=True)]
        _launch(args, grad, [None, *results])
        return [x for x in results if x is not None]
    return [
        (unscaled * grad.reshape(x.shape[: -arg.rank] + (1,) * arg.rank)).to(x.dtype)
        for arg, x, unscaled, need in zip(_INPUTS, args, saved, needs, strict=True)
        if need
    ]


def _launch(args: Sequence[Any], grad: Tensor | None, outputs: Sequence[Tensor | None]) -> None:
    """Tensors on another device go by way of the CPU."""
    on_cpu = [x if x is None or x.is_cpu else x.new_empty(x.shape, device="cpu") for x in outputs]
    cpp.launch("emd.solve", [*(x if x is None else x.cpu() for x in (*args, grad)), *on_cpu])
    for output, result in zip(outputs, on_cpu, strict=True):
        if output is not None and result is not None and output is not result:
            output.copy_(result)


_KERNEL = Passes(_forward, _backward)
_SCIPY = by_formula(_formula, [arg.dims for arg in _INPUTS], ["1"])


def _passes_for(x: Tensor) -> Passes:
    """What the `torch` back end runs. A GPU has no kernel of its own, and so comes here."""
    return _SCIPY if x.is_cpu or x.is_meta or cpp.obstacle("cpu") else _KERNEL


_PUBLIC = Signature("emd", _INPUTS, ("",), widens=True, check_sizes=_check_sizes)
# An op's result has at least one dimension of its own.
_OP = Op(
    Signature("_emd", _INPUTS, ("1",), widens=True, check_sizes=_check_sizes, check_values=_check_masses),
    _formula,
    cpp_forward=_forward,
    cpp_backward=_backward,
    eager=Passes(
        lambda args, *others: _passes_for(args[0]).forward(args, *others),
        lambda args, *others: _passes_for(args[0]).backward(args, *others),
    ),
)


def emd(cost: Tensor, row_mass: Tensor | None = None, column_mass: Tensor | None = None) -> Tensor:
    """The earth mover's distance: the least Σ F ⊙ cost over flows F ≥ 0 whose rows and columns sum to the masses.

    The solver is exact, and runs on the CPU; tensors on a GPU are copied there and back. The cost's gradient is F, and
    the masses' come from the dual potentials. Where several flows are best, the gradients are those of one of them.

    Threads share out the batch. A problem's time grows about as the cube of its side. A thread needs up to 28 bytes for
    each pair in float32, or about 120 MB at the limit. The flows and the masses' gradients are kept for backward.

    Args:
        cost: (..., T, S), with T and S at most 2,048. +inf forbids a pair. NaN or −inf makes the distance NaN.
        row_mass: (..., T), not negative, and divided by its sum; equal by default. A mass of 0 leaves its row out,
            whatever that row's costs are. So does one below 2⁻⁶² of the sum.
        column_mass: (..., S), likewise.

    Returns:
        (...), in float32 for half precision. It is +inf, with zero gradients, where a side has no mass or no flow
        avoids the forbidden pairs.
    """
    check_call(_PUBLIC, (cost, row_mass, column_mass))
    return _OP(cost, row_mass, column_mass).squeeze(-1)


register_composite(_PUBLIC, emd)
