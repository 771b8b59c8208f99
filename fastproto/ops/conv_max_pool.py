"""The private ops also return each filter's winning token, which is all that backward needs of forward."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastproto import reference
from fastproto.backends import cpp
from fastproto.ops.core.op import Op, check_call, register_composite
from fastproto.ops.core.signature import Input, Signature, layer, mask


def _check_window(sizes: Mapping[str, int]) -> str | None:
    return None if sizes["W"] > 0 else "weight must have shape (D, E, W) with a W of at least 1, got W = 0"


def _launch_as_one_segment(kernel: str, args: Sequence[Any], more: Sequence[Any]) -> None:
    maxima, winners, *gradients = more
    cpp.launch(kernel, (*args, None, maxima.unsqueeze(-2), winners.unsqueeze(-2), *gradients))


_INPUTS = (
    Input("x", "T E"),
    layer("weight", "D E W"),
    layer("bias", "D", optional=True),
    mask("mask", "T"),
    mask("pool_mask", "P T"),
)
_SIGNATURE = Signature("conv_max_pool", _INPUTS, (), check_sizes=_check_window)
# Under vmap the weights have leading dimensions too.
_MAPPED = tuple(replace(arg, leading=True) for arg in _INPUTS)
OP = Op(
    Signature("_conv_max_pool", _MAPPED[:4], ("D", "D"), positions=1, check_sizes=_check_window),
    reference.conv_max_and_winners,
    launch_cpp=_launch_as_one_segment,
)
_SEGMENTS = (*_MAPPED[:4], replace(_MAPPED[4], optional=False))
SEGMENTS_OP = Op(
    Signature("_conv_max_pool_segments", _SEGMENTS, ("P D", "P D"), positions=1, check_sizes=_check_window),
    reference.conv_max_and_winners,
    kernel="conv_max_pool",
)


def conv_max_pool(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, pool_mask: Tensor | None = None
) -> Tensor:
    """The maximum over the kept tokens of ReLU(conv1d(x)). The first of equal maxima gets the gradient.

    Args:
        x: (..., T, E). Masked tokens, and the places beyond each end, read as zeros.
        weight: (D, E, W), as in `nn.Conv1d(E, D, W, padding="same")`.
        bias: (D).
        mask: (..., T), bool or integer; non-zero keeps a token.
        pool_mask: (..., P, T), the tokens of each of P segments, which may overlap. It does not change the convolution.

    Returns:
        (..., D), or with `pool_mask` (..., P, D); zeros where no token is kept.
    """
    check_call(_SIGNATURE, (x, weight, bias, mask, pool_mask))
    if pool_mask is None:
        return OP(x, weight, bias, mask)[0]
    return SEGMENTS_OP(x, weight, bias, mask, pool_mask)[0]


register_composite(_SIGNATURE, conv_max_pool)
