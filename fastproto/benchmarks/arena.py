"""One op at one size: its inputs, its true results, and the contenders that compute it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import fastproto
from fastproto.benchmarks.products import LIBRARIES
from fastproto.benchmarks.suite import ALL_WORKLOADS
from fastproto.benchmarks.workload import Function, Shape
from fastproto.data.limits import check_memory
from fastproto.devices import gpu_memory
from fastproto.ops.core.execute import as_tuple

Record = dict[str, Any]

# A larger error, as a share of the largest true value, marks a contender as inexact. This catches a contender that
# computes something else; `fastproto check` is the test of accuracy.
LARGEST_ERROR = {"float32": 1e-3, "tf32": 2e-2, "bfloat16": 5e-2}


class Group(NamedTuple):
    """One row of the table: the work on which all contenders are timed."""

    op: str
    size: str
    device: str
    backward: bool
    precision: str = "float32"  # or bfloat16; or tf32, which is float32 with PyTorch's TF32 switches on


def allow_tf32(allowed: bool) -> None:
    """Sets both switches, for fastproto and the baselines alike. By default cuDNN's is on and cuBLAS's is off."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def contenders(group: Group) -> dict[str, Function]:
    """The functions to time. A name is a kind, such as `plain`, with a colon and a number if the kind has several."""
    workload = ALL_WORKLOADS[group.op]
    libraries = list(LIBRARIES) if (group.device, group.precision) == ("cpu", "float32") else []
    return {
        "fastproto": workload.fused,
        "plain": workload.plain,
        **{f"algebra:{number}": function for number, function in enumerate(workload.algebra)},
        **{f"{library}:{number}": form for library in libraries for number, form in enumerate(workload.with_products)},
        **{f"compile:{number}": torch.compile(form, dynamic=False) for number, form in enumerate(workload.compiled)},
    }


def failure(error: BaseException) -> Record:
    """What a record holds, in place of a time, for a contender that raised."""
    return {"mark": "failed", "problem": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}


class _LargestTensor(TorchFunctionMode):
    bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


class Arena:
    """`shape` replaces some of the sizes that the group names."""

    def __init__(self, group: Group, shape: Shape | None = None) -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        allow_tf32(group.precision == "tf32")
        self.group = group
        self.workload = ALL_WORKLOADS[group.op]
        self.shape = self.workload.shapes[group.size] | (shape or {})
        dtype = torch.bfloat16 if group.precision == "bfloat16" else torch.float32
        with torch.device("meta"):
            needed = sum(x.nbytes for x in self.workload.make(**self.shape))
        check_memory(
            4 * needed,
            f"checking {group.op} in float64",
            "choose a smaller shape",
            gpu_memory(torch.device(group.device)),
        )
        self.args = in_dtype([x.to(group.device) for x in self.workload.make(**self.shape)], dtype)
        # With no storage, the op only says what it would return.
        with fastproto.use_backend("reference"):  # only the shapes are wanted, whichever back end is forced
            outputs = as_tuple(self.workload.fused(*(x.to("meta") for x in self.args)))
        check_memory(6 * sum(y.nbytes for y in outputs), f"the results of {group.op}", "choose a smaller shape")
        self.grads = [torch.randn(y.shape, device=group.device).to(y.dtype) for y in outputs]

    def describe(self) -> Record:
        traffic = self.workload.traffic
        return {
            **self.group._asdict(),
            "shape": self.shape,
            "flops": self.workload.flops(*self.args),
            "traffic": traffic(*self.args) if traffic else sum(x.nbytes for x in [*self.args, *self.grads]),
        }

    def bind(self, function: Function, args: Sequence[Tensor], grads: Sequence[Tensor]) -> Callable[[], Any]:
        """The call to time. It returns the outputs, or with backward the gradients."""
        if not self.group.backward:
            return functools.partial(function, *args)
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        leaves = [x for x in args if x.requires_grad]
        return lambda: torch.autograd.grad(function(*args), leaves, grads)

    def check_memory(self, function: Function, args: Sequence[Tensor] | None = None) -> None:
        """Raises if a baseline's largest tensor is too large, since the system would kill the process for it."""
        largest = _LargestTensor()
        with contextlib.suppress(Exception), largest:  # a form that depends on values cannot run without storage
            getattr(function, "__wrapped__", function)(*(x.to("meta") for x in args or self.args))
        copies = 5 if self.group.backward else 2
        check_memory(copies * largest.bytes, "it", "it is left out", gpu_memory(torch.device(self.group.device)))

    def find_true_results(self) -> tuple[Tensor, ...]:
        """They are kept. Call it while the matrix products are PyTorch's own."""
        return self._exact

    def judge(self, function: Function) -> Record:
        """A contender's error against float64, and its mark if that is large."""
        results = as_tuple(self.bind(function, self.args, self._decided_grads)())
        pairs = zip(results, self._exact, strict=True)
        errors = [(x - exact).abs().max() / (exact.abs().max() or 1) for x, exact in pairs]  # all may be undecided
        error = torch.stack(errors).max().item()
        return {"error": error, "mark": None if error < LARGEST_ERROR[self.group.precision] else "inexact"}

    @functools.cached_property
    def _decided_grads(self) -> list[Tensor]:
        """The outputs' gradients, zeroed wherever rounding could change the winner, since either winner is right."""
        if self.workload.is_decided is None or not self.group.backward:
            return self.grads
        return [self.grads[0] * self.workload.is_decided(*in_dtype(self.args, torch.float64))]

    @functools.cached_property
    def _exact(self) -> tuple[Tensor, ...]:
        function = self.workload.exact or self.workload.algebra[0]
        args = in_dtype(self.args, torch.float64)
        grads = in_dtype(self._decided_grads, torch.float64)
        try:
            self.check_memory(function, args)
        except ValueError:  # fastproto in float64 needs little memory
            function = self.workload.fused
        return as_tuple(self.bind(function, args, grads)())


def in_dtype(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The arguments in another floating dtype. Masks stay as they are."""
    return [x.to(dtype) if x.is_floating_point() else x for x in tensors]
