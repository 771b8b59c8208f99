"""Registers an op with PyTorch, and routes each call.

An op is registered as `torch.ops.fastproto.NAME` and `NAME_backward`. A call on ordinary tensors that nothing is
tracing skips the dispatcher, which would cost more than a small episode's arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastproto.backends import cpp, forced, pick
from fastproto.eager.chunks import numbers_at_once
from fastproto.ops.core.autograd import Backward, Forward, apply_directly
from fastproto.ops.core.execute import Executor, Kernels
from fastproto.ops.core.signature import Plan, Signature
from fastproto.torch_internals import (
    call_below_autograd,
    can_skip_dispatcher,
    implement_for_transforms,
    is_in_forward_mode,
)

_LIBRARY = torch.library.Library("fastproto", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)


def _wants_grad(tensors: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


class Op:
    """Call it with all of the signature's arguments, in order. The keywords are the fields of `Kernels`."""

    def __init__(self, signature: Signature, formula: Callable[..., Any], **kernels: Any) -> None:
        self.signature = signature
        self.formula = formula
        self.executor = Executor(signature, formula, Kernels(**kernels))
        self.input_count = len(signature.inputs)
        self.output_count = len(signature.outputs)
        self.forward_op = self._register_forward()
        self.backward_op = self._register_backward()

    def __call__(self, *args: Any) -> Any:
        tensors = args[: self.input_count]
        if is_compiling():
            return self.forward_op(*args)
        if is_in_forward_mode(tensors):  # forward-mode derivatives come from the formula
            self.signature.check(args)
            return self.formula(*args)
        if not can_skip_dispatcher(tensors):
            self.signature.check_types(args)
            return self.forward_op(*args)
        return self.directly(*args)

    def directly(self, *args: Any) -> Any:
        """A call that skips the dispatcher, for tensors of which `is_direct` holds."""
        if _wants_grad(args[: self.input_count]):
            return apply_directly(self, *args)
        return self.executor.forward(args)

    def _register_forward(self) -> Any:
        signature = self.signature

        def real(*args: Any) -> Any:
            return self.executor.forward(signature.with_defaults(args))

        def fake(*args: Any) -> Any:
            plan = signature.check(args)
            outputs = tuple(args[0].new_empty(shape, dtype=dtype) for shape, dtype in plan.outputs)
            return outputs[0] if len(outputs) == 1 else outputs

        def differentiable(*args: Any) -> Any:
            return Forward.apply(self, *signature.with_defaults(args))

        results = ", ".join(["Tensor"] * self.output_count)
        schema = f"({signature.parameters(defaults=True)}) -> ({results})"
        return _register(signature.name, schema, real, fake, differentiable)

    def _register_backward(self) -> Any:
        """Its arguments are which inputs need a gradient, the outputs' gradients, and the op's own arguments."""
        count = self.output_count

        def real(needs: list[bool], *operands: Any) -> list[Tensor]:
            return self.executor.backward(operands[count:], operands[:count], tuple(needs))

        def fake(needs: list[bool], *operands: Any) -> list[Tensor]:
            return [x.new_empty(x.shape) for x, need in zip(operands[count:], needs, strict=True) if need]

        def differentiable(needs: list[bool], *operands: Any) -> list[Tensor]:
            return list(Backward.apply(self, tuple(needs), *operands))

        grads = ", ".join(f"Tensor grad{i}" for i in range(count))
        schema = f"(bool[] needs, {grads}, {self.signature.parameters(defaults=False)}) -> Tensor[]"
        return _register(f"{self.signature.name}_backward", schema, real, fake, differentiable)


def _register(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], differentiable: Callable[..., Any]
) -> Any:
    _LIBRARY.define(name + schema, tags=_TAGS)
    op = getattr(torch.ops.fastproto, name).default

    def autograd(*args: Any) -> Any:
        if _wants_grad([x for x in args if isinstance(x, Tensor)]):
            return differentiable(*args)
        return call_below_autograd(op, args)

    _LIBRARY.impl(op, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(op, autograd, "Autograd")
    # This keeps vmap and grad working on a compiled or exported graph, where only the op is left.
    implement_for_transforms(_LIBRARY, op, differentiable)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def register_composite(signature: Signature, function: Callable[..., Any], schema: str | None = None) -> None:
    """Registers an op that is written in terms of other ops."""
    schema = schema or f"({signature.parameters(defaults=True)}) -> Tensor"
    _LIBRARY.define(signature.name + schema, tags=_TAGS)
    _LIBRARY.impl(signature.name, function, "CompositeImplicitAutograd")
    implement_for_transforms(_LIBRARY, signature.name, function)


def is_direct(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors, in a call that nothing traces or differentiates in forward mode."""
    return not is_compiling() and can_skip_dispatcher(tensors) and not is_in_forward_mode(tensors)


def check_call(signature: Signature, args: Sequence[Any]) -> Plan:
    """Checks the tensors of a function that is not itself an `Op`. The result is cached for ordinary tensors."""
    return signature.plan(args) if not is_compiling() and can_skip_dispatcher(args) else signature.check(args)


def is_small_call(tensors: Sequence[Any], numbers: int) -> bool:
    """Whether to run a few lines of PyTorch, whose largest tensor has this many numbers, in place of the op.

    The host takes longer to prepare such a call for a kernel than a GPU takes to run it. A forced kernel still runs.
    """
    first = tensors[0]
    if is_compiling() or not 0 < numbers <= numbers_at_once(first) // 4:
        return False
    wanted = forced.get()
    backend = pick(first.device.type, wanted)
    return (backend == "torch" or (backend != "cpp" and wanted is None)) and can_skip_dispatcher(tensors)


def runs_cpp(x: Tensor) -> bool:
    """Whether an op on this tensor would run a C++ kernel."""
    if not x.is_cpu:
        return False
    return cpp.native is not None if is_compiling() else pick("cpu", forced.get()) == "cpp"
