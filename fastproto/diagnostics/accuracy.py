"""The one measure of accuracy: the error against float64, relative to the plain formula's own."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fastproto.diagnostics.cases import Spec
from fastproto.ops.core.execute import as_tuple

TF32_EPS = 2.0**-10


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def tf32_in_convolutions(allowed: bool) -> AbstractContextManager[None]:
    """PyTorch allows it by default."""
    return torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=allowed)


def evaluate(
    function: Callable[..., Any], args: Sequence[Any], grads: Sequence[Tensor] | None = None
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The outputs, then the gradient of every floating argument; and the output gradients that were used."""
    args = [x.detach().requires_grad_() if is_float(x) else x for x in args]
    outputs = as_tuple(function(*args))
    grads = grads or [torch.randn_like(y) for y in outputs]
    leaves = [x for x in args if is_float(x)]
    gradients = torch.autograd.grad(outputs, leaves, [g.to(y.dtype) for g, y in zip(grads, outputs, strict=True)])
    return [*(y.detach() for y in outputs), *gradients], grads


def share_of_tolerance(actual: Tensor, plain: Tensor, exact: Tensor, eps: float | None = None) -> float:
    """At most 1 for an accurate result; inf for a wrong shape, dtype or device, or a misplaced inf or NaN."""
    if (actual.shape, actual.dtype, actual.device) != (plain.shape, plain.dtype, plain.device):
        return math.inf
    finite = exact.isfinite()
    if not (actual.double().isclose(exact, equal_nan=True) | finite).all():
        return math.inf
    if not finite.any():
        return 0.0
    error, plain_error = ((x.double() - exact)[finite].abs().max().item() for x in (actual, plain))
    allowed = 4 * plain_error + 16 * (eps or torch.finfo(actual.dtype).eps) * exact[finite].abs().max().item()
    if 0 < allowed < math.inf and not math.isnan(error):
        return error / allowed
    return 0.0 if error <= allowed else math.inf


def worst(
    spec: Spec, args: Sequence[Any], op: Callable[..., Any] | None = None, eps: float | None = None
) -> tuple[float, str]:
    """The largest share of the tolerance among the op's outputs and gradients, and the name of that tensor."""
    actual, grads = evaluate(op or spec.op, args)
    plain, _ = evaluate(spec.formula, args, grads)
    exact, _ = evaluate(spec.formula, [x.double() if is_float(x) else x for x in args], grads)
    names = ["output"] * len(grads) + [f"gradient of {n}" for n, x in zip(spec.args, args, strict=False) if is_float(x)]
    return max(
        (share_of_tolerance(x, y, z, eps), name) for name, x, y, z in zip(names, actual, plain, exact, strict=True)
    )
