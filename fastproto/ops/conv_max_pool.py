"""A private op also returns each filter's winning token, which is all that backward needs of forward."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from fastproto import reference
from fastproto.ops.core.op import Op, check_call, register_composite
from fastproto.ops.core.signature import Input, Signature, layer, mask


def check_odd_window(sizes: Mapping[str, int]) -> str | None:
    return None if sizes["W"] % 2 else f"weight must have shape (D, E, W) with an odd W, got W = {sizes['W']}"


_INPUTS = (Input("x", "T E"), layer("weight", "D E W"), layer("bias", "D", optional=True), mask("mask", "T"))
_SIGNATURE = Signature("conv_max_pool", _INPUTS, ("D",), check_sizes=check_odd_window)
# Under vmap the weights have leading dimensions too.
_MAPPED = tuple(replace(arg, leading=True) for arg in _INPUTS)
OP = Op(
    Signature("_conv_max_pool", _MAPPED, ("D", "D"), positions=1, check_sizes=check_odd_window),
    reference.conv_max_and_winners,
)


def conv_max_pool(x: Tensor, weight: Tensor, bias: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
    """The maximum over the kept tokens of ReLU(conv1d(x)). The first of equal maxima gets the gradient.

    Args:
        x: (..., T, E). Masked tokens, and W // 2 places beyond each end, read as zeros.
        weight: (D, E, W) with an odd W, as in `nn.Conv1d(E, D, W)`.
        bias: (D).
        mask: (..., T), bool or integer; non-zero keeps a token.

    Returns:
        (..., D); zeros where no token is kept.
    """
    check_call(_SIGNATURE, (x, weight, bias, mask))
    return OP(x, weight, bias, mask)[0]


register_composite(_SIGNATURE, conv_max_pool)
