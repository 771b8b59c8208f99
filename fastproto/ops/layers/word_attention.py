"""HAPN's convolution, word attention and maximum."""

from collections.abc import Mapping

from torch import Tensor, nn

from fastproto.ops.attention_pool import attention_pool
from fastproto.ops.core.op import Op, runs_cpp
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.layers.convolve import convolve
from fastproto.ops.masked_pool import masked_max_pool
from fastproto.reference import layers


def _check_odd_window(sizes: Mapping[str, int]) -> str | None:
    return None if sizes["W"] % 2 else f"filters must have shape (D, E, W) with an odd W, got W = {sizes['W']}"


_LAYERS = {"filters": "D E W", "filter_bias": "D", "weight": "H D", "bias": "H", "u": "H"}
_INPUTS = (Input("x", "T E"), *(Input(*item) for item in _LAYERS.items()), mask("mask", "T"))
_SIGNATURE = Signature("_word_attention", _INPUTS, ("D", "D"), check_sizes=_check_odd_window)
OP = Op(_SIGNATURE, layers.word_attention)


def attend_to_states(states: Tensor, word_scores: nn.Sequential, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The token states (..., T, D) pooled by attention, and their maximum. `word_scores` is linear, tanh, linear."""
    return attention_pool(states, word_scores(states).squeeze(-1), mask), masked_max_pool(states, mask)


def word_attention(x: Tensor, conv: nn.Conv1d, word_scores: nn.Sequential, mask: Tensor) -> tuple[Tensor, Tensor]:
    """`attend_to_states` for the states ReLU(conv(x)), where masked tokens of x read as zeros."""
    if runs_cpp(x):
        hidden, _, score = word_scores
        return OP(x, conv.weight, conv.bias, hidden.weight, hidden.bias, score.weight[0], mask)  # type: ignore[index]
    kept = x.masked_fill(mask.logical_not().unsqueeze(-1), 0)
    return attend_to_states(convolve(kept, conv.weight, conv.bias).relu(), word_scores, mask)
