"""Runs a Triton kernel on a small input, and compares it with the `torch` back end in float64 on the CPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastproto.backends import triton
from fastproto.backends.verdicts import PASSED, Variant
from fastproto.eager.common import Passes
from fastproto.ops.core.signature import Input, Signature

# The largest error, as a share of a tensor's largest entry. A check looks for a broken kernel, and must not refuse a
# sound one by bad luck, so these are wider than the ops' own bound, to which `fastproto check` holds them.
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TF32_TOLERANCE = 1e-2
_SCALE = 0.7  # stands in for the call's own, which is not compiled in
_BATCH_ON_A_CARD = 6
_BATCH_IN_THE_INTERPRETER = 2


def _never(dtype: torch.dtype, tf32: bool, options: Sequence[Any]) -> bool:
    return False


def unless_other_products_serve(dtype: torch.dtype, tf32: bool, options: Sequence[Any]) -> bool:
    """For a kernel that multiplies in the dtype of its inputs, and makes float32 products from bfloat16 parts."""
    return dtype == torch.bfloat16 or (dtype == torch.float32 and not tf32)


@dataclass(frozen=True)
class Trial:
    """The small call on which an op's Triton kernels are checked.

    Args:
        sizes: of the axes that are not compiled in, each longer than a tile. The others are those of the user's call.
        largest: for an axis that is compiled in, a size from which on all run the same binary.
        weights: the inputs that are a layer's weights. They have no leading dimensions.
        tf32_switch: "matmul" or "conv", if the kernels have products that obey that switch of PyTorch's.
        needs_bfloat16: whether a call with this dtype, TF32 setting and options takes products of bfloat16 numbers.
        values_at: for an op that returns positions, its other result from the arguments and the positions.
            Rounding may choose either of two nearly equal candidates, so positions are judged by that.
        is_decided: for an op that keeps its winners to itself, which results rounding cannot give another winner. It
            takes the arguments and the tolerance.
    """

    sizes: dict[str, int]
    largest: dict[str, int] = field(default_factory=dict)
    weights: tuple[str, ...] = ()
    tf32_switch: str | None = None
    needs_bfloat16: Callable[[torch.dtype, bool, Sequence[Any]], bool] = _never
    values_at: Callable[[Sequence[Any], Tensor], Tensor] | None = None
    is_decided: Callable[[Sequence[Any], float], Tensor | bool] | None = None


class Comparison:
    """One variant of an op, on random inputs from a generator of its own."""

    def __init__(
        self, signature: Signature, trial: Trial, eager: Passes, variant: Variant, device: torch.device
    ) -> None:
        self.signature = signature
        self.trial = trial
        self.eager = eager
        self.variant = variant
        self.device = device
        self.generator = torch.Generator().manual_seed(0)
        self.sizes = trial.sizes | variant.sizes
        self.inputs = [self._random(arg, name) for arg, name in zip(signature.inputs, variant.dtypes, strict=True)]
        self.scalars: list[Any] = [_SCALE] * signature.has_scale + variant.options
        self.plan = signature.check(self.inputs)
        self.exact_args = [*map(_in_float64, self.inputs), *self.scalars]

    def _random(self, arg: Input, dtype_name: str | None) -> Tensor | None:
        if dtype_name is None:
            return None
        shape = [self.sizes[axis] for axis in arg.dims.split()]
        if arg.name not in (*self.trial.weights, "slots"):
            shape.insert(0, _BATCH_IN_THE_INTERPRETER if self.device.type == "cpu" else _BATCH_ON_A_CARD)
        if arg.is_labels:  # some rows are dropped, and the last class has none
            values = torch.randint(-1, self.sizes["N"] - 1, shape, generator=self.generator)
        elif arg.is_mask:
            values = torch.rand(shape, generator=self.generator) < 0.7
        else:  # of a size that saturates neither a softmax nor tanh
            spread = math.prod(shape[1:]) ** -0.5 if arg.name in self.trial.weights else self.sizes["D"] ** -0.25
            values = spread * torch.randn(shape, generator=self.generator, dtype=torch.float64)
        return values.to(getattr(torch, dtype_name))

    def _tolerance(self, result: Tensor) -> float:
        """Tensor cores round their operands, so with products the narrowest input counts too."""
        dtypes = [result.dtype, *(x.dtype for x in self.inputs if x is not None and self.trial.tf32_switch)]
        return max(_TF32_TOLERANCE * self.variant.tf32, *(_TOLERANCES.get(dtype, 0) for dtype in dtypes))

    def finding(self, module: str) -> str:
        """PASSED, or what is wrong with the kernels in this module. It raises where the machine may be at fault."""
        inputs = [x if x is None else x.to(self.device) for x in self.inputs]
        outputs = [torch.full(shape, -7, dtype=dtype, device=self.device) for shape, dtype in self.plan.outputs]
        expected = [_in_float64(torch.empty(shape, dtype=dtype)) for shape, dtype in self.plan.outputs]
        self.eager.forward(self.exact_args, expected, False)
        needs = self.variant.needs
        grads = self._output_gradients(expected) if needs else []
        try:
            launchers = triton.launchers(module, self.variant.op.lstrip("_"))
            saved = triton.forward(launchers, inputs, outputs, self.scalars, self.variant.saves)
            if needs:
                on_device = [grad.to(self.device) for grad in grads]
                outputs = triton.backward(launchers, inputs, on_device, self.scalars, needs, saved)
            results = [y.cpu() for y in outputs]
        except (torch.OutOfMemoryError, MemoryError, OSError):
            raise
        except Exception as error:  # a compiler or a driver may raise anything
            return failure_of(error)
        if not needs:
            return self._judge_outputs(results, expected)
        names = [f"gradient of {arg.name}" for arg, need in zip(self.signature.inputs, needs, strict=False) if need]
        return self._judge(
            names, results, self.eager.backward(self.exact_args, [*map(_in_float64, grads)], needs, None)
        )

    def _output_gradients(self, expected: Sequence[Tensor]) -> list[Tensor]:
        """Both back ends get the same positions in the place of their gradients."""
        grads = [
            torch.randn(y.shape, generator=self.generator, dtype=y.dtype).to(dtype) if y.is_floating_point() else y
            for y, dtype in zip(expected, self.plan.dtypes, strict=True)
        ]
        if self.trial.is_decided:
            grads[0] *= self.trial.is_decided(self.exact_args, self._tolerance(grads[0]))
        return grads

    def _judge_outputs(self, results: list[Tensor], expected: list[Tensor]) -> str:
        if self.trial.values_at is None:
            return self._judge(["result"] * len(results), results, expected)
        values, positions = results
        try:
            at_positions = self.trial.values_at(self.exact_args, positions).to(values.dtype)
        except (IndexError, RuntimeError):
            return "its positions are out of range"
        return self._judge(["result", "choice of positions"], [values, at_positions], [expected[0]] * 2)

    def _judge(self, names: Sequence[str], results: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
        for name, actual, exact in zip(names, results, expected, strict=True):
            largest = exact.nan_to_num(0, 0, 0).abs().max().item()
            allowed = self._tolerance(actual) * largest
            if actual.shape != exact.shape:
                return f"its {name} has the wrong shape"
            if not actual.double().isclose(exact, rtol=0, atol=allowed).all():
                error = (actual - exact).where(actual != exact, 0).abs().max().item()
                return f"its {name} is off by {error:.2g}, where {allowed:.2g} is allowed"
        return PASSED


def failure_of(error: BaseException) -> str:
    return f"it cannot be compiled or run ({type(error).__name__}: {' '.join(str(error).split())[-200:]})"


def _in_float64(x: Any) -> Any:
    return x.double() if x is not None and x.is_floating_point() else x
