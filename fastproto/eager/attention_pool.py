"""A softmax over the kept tokens, and one product with them."""

from collections.abc import Sequence

from torch import Tensor

from fastproto.eager.chunks import Chunks
from fastproto.eager.common import as_column, in_chunks, kept_or_zero, softmax_gradient
from fastproto.reference import masked_softmax
from fastproto.reference.dtypes import widened


def _weights(logits: Tensor, mask: Tensor | None) -> Tensor:
    """(..., T, 1)."""
    weights = widened(logits).softmax(-1) if mask is None else masked_softmax(widened(logits), mask.bool())
    return weights.unsqueeze(-1)


def _pooled(x: Tensor, logits: Tensor, mask: Tensor | None) -> Tensor:
    return (kept_or_zero(widened(x), as_column(mask)) * _weights(logits, mask)).sum(-2)


def _gradients(
    needs: Sequence[bool], x: Tensor, logits: Tensor, mask: Tensor | None, grad: Tensor
) -> tuple[Tensor | None, ...]:
    keep = as_column(mask)
    weights = _weights(logits, mask)
    grad = widened(grad).unsqueeze(-2)
    grad_x = kept_or_zero(weights * grad, keep) if needs[0] else None
    if not needs[1]:
        return grad_x, None
    grad_weights = kept_or_zero((widened(x) * grad).sum(-1, keepdim=True), keep)
    # A softmax ignores a shift. This one leaves less to cancel, and nothing where the tokens are equal.
    heaviest = weights.argmax(-2, keepdim=True).expand(*grad_weights.shape[:-2], 1, 1)
    grad_weights = kept_or_zero(grad_weights - grad_weights.gather(-2, heaviest), keep)
    return grad_x, kept_or_zero(softmax_gradient(weights, grad_weights, -2), keep).squeeze(-1)


PASSES = in_chunks(Chunks(("T D", "T", "T"), ("D",), "D", lambda T, D: T * D), _pooled, _gradients)
