"""The part of multi-cross attention that depends on the pair: two matrix products for each block of pairs."""

from collections.abc import Sequence

from torch import Tensor

from fastproto.eager.chunks import Chunks
from fastproto.eager.common import in_chunks
from fastproto.reference.dtypes import widened


class _Layer:
    """The hidden layer of every pair. The pairs are one axis of Q · N · K, so that each product is one large one."""

    def __init__(self, *inputs: Tensor) -> None:
        query, support, self.gap_weights, self.product_weights, query_terms, shot_terms = map(widened, inputs)
        self.query = query[..., None, None, :]
        self.support = support.unsqueeze(-4)
        self.differences = self.support - self.query
        self.sizes = self.differences.shape[-4:-1]
        self.gaps = self.differences.abs().flatten(-4, -2)
        self.products = (self.support * self.query).flatten(-4, -2)
        terms = (query_terms[..., None, None, :] + shot_terms.unsqueeze(-4)).flatten(-4, -2)
        hidden = self.gaps @ self.gap_weights.mT + self.products @ self.product_weights.mT + terms
        self.hidden = hidden.tanh_()


def _scores(*inputs: Tensor) -> Tensor:
    layer = _Layer(*inputs)
    return layer.hidden.sum(-1).unflatten(-1, layer.sizes)


def _gradients(needs: Sequence[bool], *operands: Tensor) -> list[Tensor | None]:
    layer = _Layer(*operands[:-1])
    grad = operands[-1].flatten(-3).unsqueeze(-1)
    slopes = grad.addcmul(layer.hidden.square_(), grad, value=-1)
    gradients: list[Tensor | None] = [None] * 6
    if needs[0] or needs[1]:
        of_differences = (slopes @ layer.gap_weights).unflatten(-2, layer.sizes).mul_(layer.differences.sign_())
        of_products = (slopes @ layer.product_weights).unflatten(-2, layer.sizes)
        gradients[0] = (of_products * layer.support).sub_(of_differences).sum((-3, -2))
        gradients[1] = of_differences.addcmul_(of_products, layer.query).sum(-4)
    gradients[2] = _weight_gradient(slopes, layer.gaps, layer.gap_weights) if needs[2] else None
    gradients[3] = _weight_gradient(slopes, layer.products, layer.product_weights) if needs[3] else None
    slopes = slopes.unflatten(-2, layer.sizes)
    gradients[4] = slopes.sum((-3, -2)) if needs[4] else None
    gradients[5] = slopes.sum(-4) if needs[5] else None
    return gradients


def _weight_gradient(grad: Tensor, features: Tensor, weights: Tensor) -> Tensor:
    """For the layer `features @ weights.mT`. Weights that the batch shares get one product over all of it."""
    if weights.dim() > 2:
        return grad.mT @ features
    return grad.flatten(0, -2).mT @ features.expand(*grad.shape[:-1], -1).flatten(0, -2)


_INPUTS = ("Q D", "N K D", "H D", "H D", "Q H", "N K H")
_CHUNKS = Chunks(_INPUTS, ("Q N K",), "Q N K", lambda Q, N, K, D, H: Q * N * K * max(D, H))
PASSES = in_chunks(_CHUNKS, _scores, _gradients)
