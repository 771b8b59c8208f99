"""The private ops also return each filter's winning token, which is all that backward needs of forward."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from fastproto import reference
from fastproto.backends import cpp
from fastproto.eager import conv_max_pool as eager
from fastproto.ops.core.op import Op, check_call, register_composite
from fastproto.ops.core.signature import Input, Signature, layer, mask
from fastproto.ops.core.trial import Trial, unless_other_products_serve


def _check_window(sizes: Mapping[str, int]) -> str | None:
    return None if sizes["W"] > 0 else "weight must have shape (D, E, W) with a W of at least 1, got W = 0"


def _launch_as_one_segment(kernel: str, args: Sequence[Any], more: Sequence[Any]) -> None:
    maxima, winners, *gradients = more
    cpp.launch(kernel, (*args, None, maxima.unsqueeze(-2), winners.unsqueeze(-2), *gradients))


def _states_at(args: Sequence[Any], winners: Tensor) -> Tensor:
    """The state of each winning token. It is 0 for no token, and for one that may not win."""
    x, weight, bias, mask, *segments = args
    states = reference.token_states(x, weight, bias, mask)
    if mask is not None:
        states = states * mask.bool().unsqueeze(-1)
    if segments:
        states = states.unsqueeze(-3) * segments[0].bool().unsqueeze(-1)
    return functional.pad(states, (0, 0, 1, 0)).gather(-2, winners.unsqueeze(-2) + 1).squeeze(-2)


_TRIAL = Trial(
    {"T": 70},
    weights=("weight", "bias"),
    tf32_switch="conv",
    needs_bfloat16=unless_other_products_serve,
    values_at=_states_at,
)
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
    eager=eager.PASSES,
    trial=_TRIAL,
    launch_cpp=_launch_as_one_segment,
)
_SEGMENTS = (*_MAPPED[:4], replace(_MAPPED[4], optional=False))
SEGMENTS_OP = Op(
    Signature("_conv_max_pool_segments", _SEGMENTS, ("P D", "P D"), positions=1, check_sizes=_check_window),
    reference.conv_max_and_winners,
    name="conv_max_pool",
    eager=eager.SEGMENTS,
    trial=_TRIAL,
)


def conv_max_pool(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, pool_mask: Tensor | None = None
) -> Tensor:
    """The maximum over the kept tokens of ReLU(conv1d(x)). The first of equal maxima gets the gradient.

    It keeps the position of each maximum. The `torch` back end holds the states of at least one whole sentence.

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
