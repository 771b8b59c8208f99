"""Private, and fused in C++ alone: HAPN's convolution, word attention and maximum."""

from typing import Any

from torch import Tensor, nn

from fastproto import layer_reference
from fastproto.ops.conv_max_pool import even_window
from fastproto.ops.op import Op
from fastproto.ops.signature import Input, Signature, mask

_LAYERS = {"filters": "D E W", "filter_bias": "D", "weight": "H D", "bias": "H", "u": "H"}
_INPUTS = (Input("x", "T E"), *(Input(*item) for item in _LAYERS.items()), mask("mask", "T"))
_SIGNATURE = Signature("_word_attention", _INPUTS, ("D", "D"), objection=even_window)
OP = Op(_SIGNATURE, layer_reference.word_attention, backends=["cpp"])


def word_attention(x: Tensor, conv: nn.Conv1d, hidden: Any, score: Any, mask: Tensor) -> tuple[Tensor, Tensor]:
    """For h = ReLU(conv(x)) and two linear layers: attention_pool(h, score(tanh(hidden(h)))), and the maximum of h."""
    return OP(x, conv.weight, conv.bias, hidden.weight, hidden.bias, score.weight[0], mask)
