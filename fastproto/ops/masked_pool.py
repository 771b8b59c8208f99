"""Maximum and mean over tokens. The three ops share one kernel, which fills the outputs that it is given."""

import functools

from torch import Tensor

from fastproto import reference
from fastproto.eager import masked_pool as eager
from fastproto.ops.core.op import Op
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.core.trial import Trial

_INPUTS = (Input("x", "T D"), mask("mask", "T"))
_pooling = functools.partial(Op, name="masked_pool", trial=Trial({"T": 70}))
_MAX = _pooling(
    Signature("masked_max_pool", _INPUTS, ("D",)), reference.masked_max_pool, eager=eager.MAX, split=lambda y: (y, None)
)
_AVG = _pooling(
    Signature("masked_avg_pool", _INPUTS, ("D",)), reference.masked_avg_pool, eager=eager.AVG, split=lambda y: (None, y)
)
_BOTH = _pooling(
    Signature("masked_max_avg_pool", _INPUTS, ("2D",)),
    reference.masked_max_avg_pool,
    eager=eager.BOTH,
    split=lambda y: y.chunk(2, -1),
)


def masked_max_pool(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The maximum over the kept tokens. The first of equal maxima gets the gradient.

    Args:
        x: (..., T, D).
        mask: (..., T), bool or integer; non-zero keeps a token.

    Returns:
        (..., D); zeros where no token is kept.
    """
    return _MAX(x, mask)


def masked_avg_pool(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean over the kept tokens: (..., T, D), (..., T) → (..., D), with masks as in `masked_max_pool`."""
    return _AVG(x, mask)


def masked_max_avg_pool(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """`masked_max_pool` and `masked_avg_pool` joined, in one pass: (..., T, D), (..., T) → (..., 2D)."""
    return _BOTH(x, mask)
