"""What the ops of the `torch` back end share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastproto.devices import is_capturing, products_are_exact
from fastproto.eager.chunks import Chunks
from fastproto.reference.dtypes import widened
from fastproto.torch_internals import autograd_restored

# Differences of this many numbers take longer than the shortcuts' own steps on a CPU, and far longer than a wait
# on a GPU.
_WORTH_A_SHORTCUT_ON_CPU = 1 << 19
_WORTH_A_WAIT = 1 << 28

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Passes(NamedTuple):
    """An op's two passes, as Python functions.

    Args:
        forward: takes the arguments, the outputs to fill, and whether backward may follow. It returns what backward
            gets as `saved`.
        backward: takes the arguments, the outputs' gradients, which arguments need one, and `saved`, which may be None.
            It returns the gradients that are needed.
    """

    forward: Callable[[Sequence[Any], Sequence[Tensor], bool], Any]
    backward: Callable[[Sequence[Any], Sequence[Tensor], Sequence[bool], Any], list[Tensor]]


def in_chunks(chunks: Chunks, compute: Callable[..., Any], gradients: Callable[..., Any]) -> Passes:
    """The passes of an op that saves nothing. Both functions take a chunk's tensors, and then the op's scalars."""
    count = len(chunks.inputs)

    def forward(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> None:
        chunks.forward(lambda *chunk: compute(*chunk, *args[count:]), args[:count], outputs)

    def backward(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: None) -> list[Tensor]:
        return chunks.backward(lambda *chunk: gradients(*chunk, *args[count:]), args[:count], grads, needs)

    return Passes(forward, backward)


def by_autograd(formula: Callable[..., Any], inputs: int, outputs: int = 1) -> Callable[..., Any]:
    """The function for `Chunks.backward` that differentiates a formula with this many tensors in and out."""

    def gradients(needs: Sequence[bool], *operands: Any) -> list[Tensor | None]:
        grads = operands[inputs : inputs + outputs]
        with autograd_restored(), torch.enable_grad():
            args = [widened(x).detach().requires_grad_() if needs[i] else x for i, x in enumerate(operands[:inputs])]
            results = formula(*args, *operands[inputs + outputs :])
            results = [results] if isinstance(results, Tensor) else results
            results = [y.expand(grad.shape).to(grad.dtype) for y, grad in zip(results, grads, strict=True)]
            found = iter(torch.autograd.grad(results, [x for i, x in enumerate(args) if needs[i]], grads))
        return [next(found) if need else None for need in needs]

    return gradients


def by_formula(formula: Callable[..., Any], inputs: Sequence[str], outputs: Sequence[str]) -> Passes:
    """For a fused layer. The models take a plain path instead, so only a traced graph gets here."""
    chunks = Chunks(tuple(inputs), tuple(outputs), "", lambda **sizes: math.prod(sorted(sizes.values())[-2:]))
    return in_chunks(chunks, formula, by_autograd(formula, len(inputs), len(outputs)))


def may_take_shortcut(x: Tensor, numbers: int) -> bool:
    """Whether a call that would take differences of this many numbers should try a matrix product first.

    A product can lose digits. Finding out where it did reads values, which waits for a GPU, so only large calls do it.
    """
    if x.is_cpu:
        return numbers >= _WORTH_A_SHORTCUT_ON_CPU and products_are_exact()
    return numbers > _WORTH_A_WAIT and products_are_exact() and not x.is_meta and not is_capturing(x.device)


def kept_or_zero(x: Tensor, keep: Tensor | None) -> Tensor:
    """`where(keep, x, 0)`, for a bool mask or none. On a CPU a product of the bits is several times as fast."""
    if keep is None:
        return x
    if not x.is_cpu:
        return torch.where(keep, x, 0)
    bits = _INTEGERS[x.dtype.itemsize]
    return (x.view(bits) * keep.to(bits)).view(x.dtype)


def kept_or_lowest(x: Tensor, keep: Tensor | None) -> Tensor:
    """`where(keep, x, −inf)`."""
    if keep is None:
        return x
    if not x.is_cpu:
        return torch.where(keep, x, -math.inf)
    return kept_or_zero(x, keep).add_(torch.where(keep, 0, -math.inf).to(x.dtype))


def as_column(mask: Tensor | None) -> Tensor | None:
    """A mask (..., T) as bool (..., T, 1)."""
    return None if mask is None else mask.bool().unsqueeze(-1)


def first_maxima(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x.max(-2, keepdim=True)`, except that of several NaN any may win.

    On a CPU that call takes one number at a time, while pooling an image with its channels last takes whole vectors.
    """
    if not x.is_cpu:
        return x.max(-2, keepdim=True)
    *leading, rows, columns = x.shape
    images = widened(x).reshape(-1, 1, rows, columns).permute(0, 3, 1, 2)
    tops, places = functional.max_pool2d(images, (1, rows), return_indices=True)
    return tops.view(*leading, 1, columns), places.view(*leading, 1, columns)


def as_keys(values: Tensor) -> Tensor:
    """Finite numbers in the same order, with NaN as +inf above them. That leaves −inf to mark what must not win."""
    return values.nan_to_num(nan=math.inf)


def softmax_gradient(weights: Tensor, grad: Tensor, dim: int) -> Tensor:
    """The gradient of the logits, from that of the weights, which is used up."""
    return grad.sub_((weights * grad).sum(dim, keepdim=True)).mul_(weights)
