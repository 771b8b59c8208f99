"""Makes an op a citizen of PyTorch: torch.library, autograd of any order, torch.func and torch.compile.

An op is registered as `torch.ops.fastproto.NAME` and `NAME_backward`. A call on ordinary tensors that nothing is
tracing skips the dispatcher, which would cost more than a small episode's arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _has_storage,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

from fastproto.backends import cpp, forced, pick
from fastproto.ops.execute import Executor, restricted
from fastproto.ops.signature import Plan, Signature

_LIBRARY = torch.library.Library("fastproto", "DEF")
_ORDINARY = (Tensor, torch.nn.Parameter)


def is_direct(tensors: Sequence[Any]) -> bool:
    """Whether a kernel may read these tensors without anything in PyTorch having to see the call."""
    for x in tensors:
        if x is not None and (type(x) not in _ORDINARY or not _has_storage(x) or x.is_neg() or x.is_nested):
            return False
    return not (
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_torch_function_mode_enabled()
        or _get_tracing_state()
        or profiler._is_profiler_enabled
    )


def _wants_grad(tensors: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


class Op:
    """Call it with all of the signature's arguments, in order. See `Executor` for the other arguments."""

    def __init__(
        self,
        signature: Signature,
        formula: Callable[..., Any],
        kernel: str | None = None,
        split: Callable[..., Sequence[Tensor | None]] | None = None,
        backends: Sequence[str] = ("cpp", "triton", "cuda"),
        gradients: Callable[..., list[Tensor]] | None = None,
    ) -> None:
        self.signature, self.formula = signature, formula
        self.executor = Executor(signature, formula, kernel or signature.name.lstrip("_"), split, backends, gradients)
        self.count, self.output_count = len(signature.inputs), len(signature.outputs)
        self._register()

    def __call__(self, *args: Any) -> Any:
        tensors = args[: self.count]
        if is_compiling():
            return self.forward_op(*args)
        if forward_ad._current_level >= 0:  # forward-mode derivatives come from the formula
            self.signature.check(args)
            return self.formula(*args)
        if not is_direct(tensors):
            self.signature.check_types(args)
            return self.forward_op(*args)
        if _wants_grad(tensors):
            return _apply_direct(self, *args)
        return self.executor.forward(args)

    def _register(self) -> None:
        name, signature = self.signature.name, self.signature
        results = ", ".join(["Tensor"] * self.output_count)
        grads = ", ".join(f"Tensor grad{i}" for i in range(self.output_count))
        tags = (torch.Tag.pt2_compliant_tag,)
        _LIBRARY.define(f"{name}({signature.parameters(True)}) -> ({results})", tags=tags)
        _LIBRARY.define(f"{name}_backward(bool[] needs, {grads}, {signature.parameters(False)}) -> Tensor[]", tags=tags)
        self.forward_op = getattr(torch.ops.fastproto, name).default
        self.backward_op = getattr(torch.ops.fastproto, f"{name}_backward").default

        def forward(*args: Any) -> Any:
            return self.executor.forward(signature.completed(args))

        def fake_forward(*args: Any) -> Any:
            plan = signature.check(args)
            outputs = tuple(args[0].new_empty(shape, dtype=dtype) for shape, dtype in plan.outputs)
            return outputs[0] if len(outputs) == 1 else outputs

        def tracked_forward(*args: Any) -> Any:
            return _Forward.apply(self, *signature.completed(args))

        def backward(needs: list[bool], *rest: Any) -> list[Tensor]:
            return self.executor.backward(rest[self.output_count :], rest[: self.output_count], needs)

        def fake_backward(needs: list[bool], *rest: Any) -> list[Tensor]:
            return [x.new_empty(x.shape) for x, need in zip(rest[self.output_count :], needs, strict=True) if need]

        def tracked_backward(needs: list[bool], *rest: Any) -> list[Tensor]:
            return list(_Backward.apply(self, tuple(needs), *rest))

        _implement(self.forward_op, forward, fake_forward, tracked_forward)
        _implement(self.backward_op, backward, fake_backward, tracked_backward)


def checked(signature: Signature, args: Sequence[Any]) -> Plan:
    """Checks the tensors of a function that is not itself an `Op`, as cheaply as they allow."""
    return signature.plan(args) if not is_compiling() and is_direct(args) else signature.check(args)


def runs_cpp(x: Tensor) -> bool:
    """Whether an op on this tensor would run a C++ kernel. A model asks before it calls an op that has no other."""
    return x.is_cpu and (cpp.native is not None if is_compiling() else pick("cpu", forced.get()) == "cpp")


def register_composite(signature: Signature, function: Callable[..., Any], schema: str | None = None) -> None:
    """Registers an op that is written in terms of other ops."""
    _LIBRARY.define(
        signature.name + (schema or f"({signature.parameters(True)}) -> Tensor"), tags=(torch.Tag.pt2_compliant_tag,)
    )
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        _LIBRARY.impl(signature.name, function, key)


def _implement(op: Any, real: Callable[..., Any], fake: Callable[..., Any], tracked: Callable[..., Any]) -> None:
    def autograd(*args: Any) -> Any:
        if _wants_grad([x for x in args if isinstance(x, Tensor)]):
            return tracked(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    _LIBRARY.impl(op, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(op, autograd, "Autograd")
    # torch.func can only transform an autograd.Function that it meets before its own dispatch. This key comes
    # first, which keeps vmap and grad working on a compiled or exported graph, where only the op is left.
    _LIBRARY.impl(op, tracked, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(op, fake, lib=_LIBRARY)


def _save(ctx: Any, op: Op, tensors: Sequence[Tensor | None], scalars: Sequence[float]) -> None:
    ctx.op, ctx.scalars, ctx.backend = op, scalars, forced.get()
    ctx.save_for_backward(*tensors)


def _spread(values: Sequence[Tensor], chosen: Sequence[bool]) -> list[Tensor | None]:
    rest = iter(values)
    return [next(rest) if take else None for take in chosen]


def _mapped_first(args: Sequence[Any], dims: Sequence[int | None], ranks: Sequence[int], size: int) -> list[Any]:
    """Turns vmap's dimension into the first leading dimension of every tensor, without a copy."""
    moved = [
        x if x is None else x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim, _ in zip(args, dims, ranks, strict=False)
    ]
    pairs = list(zip(moved, ranks, strict=True))
    leading = max(x.dim() - rank for x, rank in pairs if x is not None)
    aligned = [x if x is None else x[(slice(None), *[None] * (leading + rank - x.dim()))] for x, rank in pairs]
    return [*aligned, *args[len(ranks) :]]


def _save_call(ctx: Any, op: Op, args: Sequence[Any], output: Any) -> None:
    positions = output[op.executor.floats :] if op.signature.positions else ()
    _save(ctx, op, (*args[: op.count], *positions), args[op.count :])


def _gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    op, needs, tensors = ctx.op, ctx.needs_input_grad[1:], ctx.saved_tensors
    if op.signature.positions:
        grads, tensors = (*grads[: op.executor.floats], *tensors[op.count :]), tensors[: op.count]
    token = forced.set(ctx.backend)
    try:
        if not torch.is_grad_enabled() and is_direct((*grads, *tensors)):
            results = op.executor.backward((*tensors, *ctx.scalars), grads, needs, ctx.saved)
        else:
            results = op.backward_op(needs, *grads, *tensors, *ctx.scalars)
    finally:
        forced.reset(token)
    return None, *_spread(results, needs)


class _Direct(torch.autograd.Function):
    """A call that skips the dispatcher. Its kernel may leave backward something beside the inputs."""

    @staticmethod
    def forward(ctx: Any, op: Op, *args: Any) -> Any:
        output = op.executor.forward(args, ctx)
        _save_call(ctx, op, args, output)
        return output

    backward = staticmethod(_gradients)


class _Forward(torch.autograd.Function):
    """A call through the dispatcher, in the form that torch.func can transform."""

    @staticmethod
    def forward(op: Op, *args: Any) -> Any:
        return op.forward_op(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.saved = None
        _save_call(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(_gradients)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], op: Op, *args: Any) -> tuple[Any, Any]:
        ranks = [arg.rank for arg in op.signature.inputs]
        # A sample's shapes are checked first: the mapped dimension must not stand in for a missing one.
        op.signature.check([x if dim is None else _sample(x, dim) for x, dim in zip(args, dims[1:], strict=True)])
        return op.forward_op(*_mapped_first(args, dims[1:], ranks, info.batch_size)), 0


def _sample(x: Tensor, dim: int) -> Tensor:
    """A tensor with the shape, dtype and device of one of vmap's samples."""
    return x.new_empty(()).expand(x.movedim(dim, 0).shape[1:])


class _Backward(torch.autograd.Function):
    """The fused backward as a function in its own right, so that the formula runs only for a second derivative."""

    @staticmethod
    def forward(op: Op, needs: tuple[bool, ...], *rest: Any) -> tuple[Tensor, ...]:
        return tuple(op.backward_op(needs, *rest))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op, ctx.needs = inputs[:2]
        end = 2 + op.output_count + op.count
        _save(ctx, op, inputs[2:end], inputs[end:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        op, chosen, rest = ctx.op, ctx.needs_input_grad[2:], (*ctx.saved_tensors, *ctx.scalars)

        def gradients(*rest: Any) -> Any:
            return op.executor.formula_gradients(rest[op.output_count :], rest[: op.output_count], ctx.needs)

        leaves = [x for x, take in zip(rest, chosen, strict=True) if take]
        return None, None, *_spread(torch.func.vjp(restricted(gradients, rest, chosen), *leaves)[1](grads), chosen)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], op: Op, needs: tuple[bool, ...], *rest: Any) -> tuple[Any, Any]:
        ranks = [len(shape.split()) for shape in op.signature.outputs] + [arg.rank for arg in op.signature.inputs]
        results = op.backward_op(needs, *_mapped_first(rest, dims[2:], ranks, info.batch_size))
        inputs = zip(rest[op.output_count :], dims[2 + op.output_count :], needs, strict=True)
        shapes = [(x if dim is None else _sample(x, dim)).shape for x, dim, need in inputs if need]
        return tuple(x.reshape(info.batch_size, *shape) for x, shape in zip(results, shapes, strict=True)), 0


# Function.apply looks for torch.func's wrappers on every call, which `is_direct` has ruled out. It calls this next.
_apply_direct = super(torch.autograd.Function, _Direct).apply
