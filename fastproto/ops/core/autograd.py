"""The autograd functions that every op shares: first and second derivatives, and vmap."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastproto.backends import forced
from fastproto.ops.core.execute import with_others_fixed, without_autocast
from fastproto.torch_internals import can_skip_dispatcher, quick_apply

if TYPE_CHECKING:
    from fastproto.ops.core.op import Op


def _save(ctx: Any, op: "Op", tensors: Sequence[Tensor | None], scalars: Sequence[float]) -> None:
    ctx.op = op
    ctx.scalars = scalars
    ctx.backend = forced.get()  # backward may run in another thread, or after `use_backend` has ended
    ctx.save_for_backward(*tensors)


def _save_call(ctx: Any, op: "Op", args: Sequence[Any], output: Any) -> None:
    """Saves the inputs, followed by any outputs that are positions."""
    positions = output[op.executor.float_outputs :] if op.signature.positions else ()
    _save(ctx, op, (*args[: op.input_count], *positions), args[op.input_count :])


def _with_gaps(values: Sequence[Tensor], chosen: Sequence[bool]) -> list[Tensor | None]:
    """Puts the values in the chosen places, and None in the others."""
    remaining = iter(values)
    return [next(remaining) if is_chosen else None for is_chosen in chosen]


def _gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    op = ctx.op
    needs = ctx.needs_input_grad[1:]
    tensors = ctx.saved_tensors
    if op.signature.positions:  # a backward kernel takes the positions in the place of their gradients
        grads = (*grads[: op.executor.float_outputs], *tensors[op.input_count :])
        tensors = tensors[: op.input_count]
    token = forced.set(ctx.backend)
    try:
        if not torch.is_grad_enabled() and can_skip_dispatcher((*grads, *tensors)):
            results = op.executor.backward((*tensors, *ctx.scalars), grads, needs, ctx.saved)
        else:
            results = op.backward_op(needs, *grads, *tensors, *ctx.scalars)
    finally:
        forced.reset(token)
    return None, *_with_gaps(results, needs)


def _mapped_first(args: Sequence[Any], dims: Sequence[int | None], ranks: Sequence[int], size: int) -> list[Any]:
    """Turns vmap's dimension into the first leading dimension of every tensor, without a copy."""
    moved = {}
    for position, (x, dim) in enumerate(zip(args[: len(ranks)], dims, strict=False)):
        if x is not None:
            moved[position] = x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
    most_leading = max(x.dim() - ranks[position] for position, x in moved.items())
    results = list(args)
    for position, x in moved.items():
        missing = most_leading + ranks[position] - x.dim()
        results[position] = x[(slice(None), *[None] * missing)]
    return results


def _one_sample(x: Any, dim: int | None) -> Any:
    """A tensor with the shape, dtype and device of one of vmap's samples."""
    return x if dim is None else x.new_empty(()).expand(x.movedim(dim, 0).shape[1:])


class _Direct(torch.autograd.Function):
    """A call that skips the dispatcher. Its kernel may save something for backward, beside the inputs."""

    @staticmethod
    def forward(ctx: Any, op: "Op", *args: Any) -> Any:
        output = op.executor.forward(args, ctx)
        _save_call(ctx, op, args, output)
        return output

    backward = staticmethod(_gradients)


apply_directly = quick_apply(_Direct)


class Forward(torch.autograd.Function):
    """A call through the dispatcher, in the form that torch.func can transform."""

    @staticmethod
    def forward(op: "Op", *args: Any) -> Any:
        return op.forward_op(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op, *args = inputs
        ctx.saved = None
        _save_call(ctx, op, args, output)

    backward = staticmethod(_gradients)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], op: "Op", *args: Any) -> tuple[Any, Any]:
        ranks = [arg.rank for arg in op.signature.inputs]
        # A sample's shapes are checked first: the mapped dimension must not stand in for a missing one.
        op.signature.check(list(map(_one_sample, args, dims[1:])))
        return op.forward_op(*_mapped_first(args, dims[1:], ranks, info.batch_size)), 0


class Backward(torch.autograd.Function):
    """The fused backward as a function in its own right, so that the formula runs only for a second derivative.

    Its `operands` are the outputs' gradients, and then the op's arguments.
    """

    @staticmethod
    def forward(op: "Op", needs: tuple[bool, ...], *operands: Any) -> tuple[Tensor, ...]:
        return tuple(op.backward_op(needs, *operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op, ctx.needs, *operands = inputs
        tensor_count = op.output_count + op.input_count
        _save(ctx, op, operands[:tensor_count], operands[tensor_count:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        op = ctx.op
        chosen = ctx.needs_input_grad[2:]
        operands = (*ctx.saved_tensors, *ctx.scalars)

        def first_derivatives(*operands: Any) -> Any:
            return op.executor.formula_gradients(operands[op.output_count :], operands[: op.output_count], ctx.needs)

        leaves = [x for x, is_chosen in zip(operands, chosen, strict=True) if is_chosen]
        pull_back = torch.func.vjp(with_others_fixed(first_derivatives, operands, chosen), *leaves)[1]
        with without_autocast(leaves[0]):
            return None, None, *_with_gaps(pull_back(grads), chosen)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], op: "Op", needs: tuple[bool, ...], *operands: Any) -> tuple[Any, Any]:
        ranks = [len(shape.split()) for shape in op.signature.outputs] + [arg.rank for arg in op.signature.inputs]
        results = op.backward_op(needs, *_mapped_first(operands, dims[2:], ranks, info.batch_size))
        inputs = zip(operands[op.output_count :], dims[2 + op.output_count :], needs, strict=True)
        shapes = [_one_sample(x, dim).shape for x, dim, need in inputs if need]
        return tuple(x.reshape(info.batch_size, *shape) for x, shape in zip(results, shapes, strict=True)), 0
