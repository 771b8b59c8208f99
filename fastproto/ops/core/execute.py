"""Runs an op's forward or backward on real tensors: allocates the results and launches the back end's kernel."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastproto.backends import MODULES, cuda, forced, pick, stand_in, triton
from fastproto.eager.common import Passes, by_formula
from fastproto.ops.core.signature import Plan, Signature
from fastproto.ops.core.trial import Trial
from fastproto.ops.core.trust import Trust
from fastproto.torch_internals import autograd_restored, may_autocast

Launch = Callable[[str, Sequence[Any], Sequence[Any]], None]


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


class Kernels(NamedTuple):
    """How the back ends run one op.

    A C++ or CUDA kernel takes the op's inputs and then its outputs. A backward kernel takes the inputs, the outputs'
    gradients, and a gradient to fill (or None) for each input that is not a mask. An output of positions has no
    gradient, so the positions themselves are passed in that place.

    Args:
        eager: the passes of the `torch` back end. By default they are the formula's, in chunks of the batch.
        trial: how the Triton kernels are checked. An op without one has kernels in C++ alone.
        name: of the C++ and CUDA kernels, and of the module that holds the op's Triton `Launchers`, if not the op's.
        split: maps the outputs, or their gradients, to a C++ or CUDA kernel's operands, where the two differ.
        cpp_forward: stands in for the C++ kernel, where the pass is more than one launch. `Passes` explains it.
        cpp_backward: likewise.
        launch_cpp: takes a C++ kernel's name, the op's arguments and the further operands, if a launch needs more.
    """

    eager: Passes | None = None
    trial: Trial | None = None
    name: str | None = None
    split: Callable[..., Sequence[Tensor | None]] | None = None
    cpp_forward: Callable[[Sequence[Any], Sequence[Tensor], bool], Any] | None = None
    cpp_backward: Callable[[Sequence[Any], Sequence[Tensor], Sequence[bool], Any], list[Tensor]] | None = None
    launch_cpp: Launch | None = None


class Executor:
    """Runs one op on whichever back end is in use. `formula` is the op in plain PyTorch."""

    def __init__(self, signature: Signature, formula: Callable[..., Any], kernels: Kernels) -> None:
        self.signature = signature
        self.formula = formula
        self.split = kernels.split
        self.cpp_forward = kernels.cpp_forward
        self.cpp_backward = kernels.cpp_backward
        self.launch_cpp = kernels.launch_cpp
        self.eager = kernels.eager or by_formula(formula, [arg.dims for arg in signature.inputs], signature.outputs)
        kernel = kernels.name or signature.name.lstrip("_")
        self.trust = Trust(signature, kernels.trial, self.eager, kernel) if kernels.trial else None
        self.triton_name = (kernel, signature.name.lstrip("_"))
        self.forward_kernel = f"{kernel}.forward"
        self.backward_kernel = f"{kernel}.backward"
        self.input_count = len(signature.inputs)
        self.float_outputs = len(signature.outputs) - signature.positions

    def _backend(self, plan: Plan, args: Sequence[Any], saves: bool, needs: tuple[bool, ...] | None = None) -> str:
        """The back end that will run this pass."""
        backend = pick(plan.device_type, forced.get())
        if plan.empty:
            return "reference"
        if backend == "cuda" and not cuda.covers(self.forward_kernel, plan.dtypes[0], len(plan.shapes[0])):
            backend = stand_in(plan.device_type)
        if backend == "triton" and not (self.trust and self.trust.allows(plan, args, saves, needs)):
            return "torch"
        return backend

    def forward(self, args: tuple[Any, ...], context: Any = None) -> Any:
        """`context` is autograd's, if backward may follow. It gets the attribute `saved`, which `backward` takes."""
        plan = self.signature.plan(args)
        saves = context is not None
        backend = self._backend(plan, args, saves)
        if self.signature.check_values:
            self.signature.check_values(args)
        saved = None
        if backend == "reference":
            outputs = self._formula_forward(args, plan)
        else:
            first = args[0]
            outputs = [first.new_empty(*shape, dtype=dtype) for shape, dtype in plan.outputs]
            if backend == "triton":
                try:
                    launchers = triton.launchers(*self.triton_name)
                    saved = triton.forward(
                        launchers, args[: self.input_count], outputs, args[self.input_count :], saves
                    )
                except Exception as error:  # a compiler or a driver may raise anything
                    cast(Trust, self.trust).note_failure(error, plan, args, saves)
                    return self.forward(args, context)
            elif backend == "torch":
                saved = self._eager_forward(args, outputs, saves)
            elif backend == "cpp" and self.cpp_forward:
                saved = self.cpp_forward(args, outputs, saves)
            else:
                self._launch(backend, self.forward_kernel, args, self.split(*outputs) if self.split else outputs)
        if saves:
            context.saved = backend, saved
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def backward(
        self, args: tuple[Any, ...], grads: Sequence[Tensor], needs: tuple[bool, ...], record: Any = None
    ) -> list[Tensor]:
        """The gradients of the arguments marked in `needs`.

        `record` is the back end that ran forward and what it saved. Without it, a kernel finds that again.
        """
        saver, saved = record or (None, None)
        if saver == "cpp":
            return self._native_backward(saver, args, grads, needs, saved)
        plan = self.signature.plan(args)
        backend = "torch" if saver == "torch" else self._backend(plan, args, True, needs)
        saved = saved if saver == backend else None
        if backend == "reference":
            return self._formula_backward(args, grads, needs)
        if backend == "triton":
            try:
                launchers = triton.launchers(*self.triton_name)
                inputs = args[: self.input_count]
                return triton.backward(launchers, inputs, grads, args[self.input_count :], needs, saved)
            except Exception as error:
                cast(Trust, self.trust).note_failure(error, plan, args, True, needs)
                return self._eager_backward(args, grads, needs, None)
        if backend == "torch":
            return self._eager_backward(args, grads, needs, saved)
        return self._native_backward(backend, args, grads, needs, saved)

    def _native_backward(
        self, backend: str, args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any
    ) -> list[Tensor]:
        if backend == "cpp" and self.cpp_backward:
            return self.cpp_backward(args, grads, needs, saved)
        results = [x.new_empty(x.shape) if need else None for x, need in zip(args, needs, strict=True)]
        slots = [x for x, arg in zip(results, self.signature.inputs, strict=False) if not arg.is_mask]
        self._launch(backend, self.backward_kernel, args, [*(self.split(*grads) if self.split else grads), *slots])
        return [x for x in results if x is not None]

    def _eager_forward(self, args: Sequence[Any], outputs: Sequence[Tensor], saves: bool) -> Any:
        with torch.no_grad(), without_autocast(args[0]):
            return self.eager.forward(args, outputs, saves)

    def _eager_backward(
        self, args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any
    ) -> list[Tensor]:
        with torch.no_grad(), without_autocast(args[0]):
            return self.eager.backward(args, grads, needs[: self.input_count], saved)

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

    def _formula_forward(self, args: Sequence[Any], plan: Plan) -> list[Tensor]:
        if all(0 in shape for shape in plan.shapes):  # a search for no class must not measure every distance first
            return [args[0].new_empty(shape, dtype=dtype) for shape, dtype in plan.outputs]
        results = zip(self._formula(*args), plan.dtypes, strict=True)
        return [x.to(dtype, memory_format=torch.contiguous_format, copy=True) for x, dtype in results]

    def _differentiable(self, *args: Any) -> tuple[Tensor, ...]:
        return self._formula(*args)[: self.float_outputs]

    def _formula_backward(self, args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor]:
        if not any(grad.numel() for grad in grads):
            return [x.new_zeros(x.shape) for x, need in zip(args, needs, strict=True) if need]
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
