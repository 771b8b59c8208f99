"""Runs an op's forward or backward on real tensors: allocates the results and launches the back end's kernel."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastproto.backends import MODULES, cuda, forced, pick, stand_in, triton
from fastproto.ops.core.signature import Plan, Signature
from fastproto.torch_internals import autograd_restored, may_autocast

Launch = Callable[[str, Sequence[Any], Sequence[Any]], None]


class CppPasses(NamedTuple):
    """For an op whose passes on the C++ back end are more than one launch each.

    Args:
        forward: takes the arguments, the outputs to fill, and whether backward may follow. It returns what backward
            gets as `saved`. None stands for the usual launch.
        backward: takes the arguments, the outputs' gradients, which arguments need one, and `saved`, which may be None.
    """

    forward: Callable[[Sequence[Any], Sequence[Tensor], bool], Any] | None
    backward: Callable[[Sequence[Any], Sequence[Tensor], Sequence[bool], Any], list[Tensor]]


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if may_autocast(x) else nullcontext()


def with_others_fixed(function: Callable[..., Any], args: Sequence[Any], chosen: Sequence[bool]) -> Callable[..., Any]:
    """`function` of the chosen arguments alone, with the others fixed."""

    def call(*values: Tensor) -> Any:
        remaining = iter(values)
        return function(*(next(remaining) if is_chosen else arg for arg, is_chosen in zip(args, chosen, strict=True)))

    return call


class Executor:
    """Runs one op on whichever back end is in use.

    A C++ or CUDA kernel takes the op's inputs and then its outputs. A backward kernel takes the inputs, the outputs'
    gradients, and a gradient to fill (or None) for each input that is not a mask. An output of positions has no
    gradient, so the positions themselves are passed in that place.

    Args:
        formula: the op in plain PyTorch.
        kernel: the name of the C++ and CUDA kernels, and of the module that holds the op's Triton `Launchers`.
        split: maps the outputs, or their gradients, to a C++ or CUDA kernel's operands, where the two differ.
        backends: those that have a kernel. The others run the formula.
        cpp_passes: functions that stand in for the C++ kernels.
        launch_cpp: takes a C++ kernel's name, the op's arguments and the further operands, if a launch needs more.
    """

    def __init__(
        self,
        signature: Signature,
        formula: Callable[..., Any],
        kernel: str,
        split: Callable[..., Sequence[Tensor | None]] | None,
        backends: Sequence[str],
        cpp_passes: CppPasses | None,
        launch_cpp: Launch | None = None,
    ) -> None:
        self.signature = signature
        self.formula = formula
        self.split = split
        self.backends = backends
        self.cpp_passes = cpp_passes
        self.launch_cpp = launch_cpp
        self.triton_name = (kernel, signature.name.lstrip("_"))
        self.forward_kernel = f"{kernel}.forward"
        self.backward_kernel = f"{kernel}.backward"
        self.input_count = len(signature.inputs)
        self.float_outputs = len(signature.outputs) - signature.positions

    def _backend(self, plan: Plan) -> str | None:
        """The back end whose kernel will run, or None if the formula will."""
        backend = pick(plan.device_type, forced.get())
        if backend == "cuda" and not cuda.covers(self.forward_kernel, plan.dtypes[0], len(plan.shapes[0])):
            backend = stand_in(plan.device_type)
        return backend if backend in self.backends and not plan.empty else None

    def forward(self, args: Sequence[Any], context: Any = None) -> Any:
        """`context` is autograd's, if backward may follow. It gets the attribute `saved`, which `backward` takes."""
        plan = self.signature.plan(args)
        backend = self._backend(plan)
        if self.signature.check_values:
            self.signature.check_values(args)
        saved = None
        if backend is None:
            outputs = self._formula_forward(args, plan.dtypes)
        else:
            first = args[0]
            outputs = [first.new_empty(*shape, dtype=dtype) for shape, dtype in plan.outputs]
            if backend == "triton":
                launchers = triton.launchers(*self.triton_name)
                saved = triton.forward(
                    launchers, args[: self.input_count], outputs, args[self.input_count :], context is not None
                )
            elif self.cpp_passes and self.cpp_passes.forward:
                saved = self.cpp_passes.forward(args, outputs, context is not None)
            else:
                self._launch(backend, self.forward_kernel, args, self.split(*outputs) if self.split else outputs)
        if context is not None:
            context.saved = saved
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def backward(
        self, args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any = None
    ) -> list[Tensor]:
        """The gradients of the arguments marked in `needs`. Without `saved`, a kernel that wants it finds it again."""
        backend = self._backend(self.signature.plan(args))
        if backend is None:
            return self._formula_backward(args, grads, needs)
        if backend == "triton":
            launchers = triton.launchers(*self.triton_name)
            return triton.backward(launchers, args[: self.input_count], grads, args[self.input_count :], needs, saved)
        if self.cpp_passes:
            return self.cpp_passes.backward(args, grads, needs, saved)
        results = [x.new_empty(x.shape) if need else None for x, need in zip(args, needs, strict=True)]
        slots = [x for x, arg in zip(results, self.signature.inputs, strict=False) if not arg.is_mask]
        self._launch(backend, self.backward_kernel, args, [*(self.split(*grads) if self.split else grads), *slots])
        return [x for x in results if x is not None]

    def _launch(self, backend: str, kernel: str, args: Sequence[Any], more: Sequence[Tensor | None]) -> None:
        if self.launch_cpp and backend == "cpp":
            self.launch_cpp(kernel, args, more)
        elif len(args) == self.input_count:
            MODULES[backend].launch(kernel, (*args, *more))
        else:
            MODULES[backend].launch(kernel, (*args[:-1], *more), args[-1])

    def _formula(self, *args: Any) -> tuple[Tensor, ...]:
        with without_autocast(args[0]):
            return as_tuple(self.formula(*args))

    def _formula_forward(self, args: Sequence[Any], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        results = zip(self._formula(*args), dtypes, strict=True)
        return [x.to(dtype, memory_format=torch.contiguous_format, copy=True) for x, dtype in results]

    def _differentiable(self, *args: Any) -> tuple[Tensor, ...]:
        return self._formula(*args)[: self.float_outputs]

    def _formula_backward(self, args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor]:
        with autograd_restored(), torch.enable_grad(), without_autocast(args[0]):
            leaves = [x.detach().requires_grad_() for x, need in zip(args, needs, strict=True) if need]
            outputs = with_others_fixed(self._differentiable, args, needs)(*leaves)
            results = torch.autograd.grad(outputs, leaves, grads[: self.float_outputs])
        return [x.clone(memory_format=torch.contiguous_format) for x in results]

    def formula_gradients(self, args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]) -> Any:
        """What `backward` gives, as a formula that can be differentiated again."""
        leaves = [x for x, need in zip(args, needs, strict=True) if need]
        pull_back = torch.func.vjp(with_others_fixed(self._differentiable, args, needs), *leaves)[1]
        with without_autocast(args[0]):
            return pull_back(tuple(grads[: self.float_outputs]))
