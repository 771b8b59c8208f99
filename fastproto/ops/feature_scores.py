"""Private, and fused in C++ alone: the three convolutions of feature attention."""

from torch import Tensor, nn

from fastproto import layer_reference
from fastproto.ops.dropout import keys_and_rate
from fastproto.ops.op import Op
from fastproto.ops.signature import Input, Signature, mask

_LAYERS = {"first": "A K", "first_bias": "A", "second": "B A K", "second_bias": "B", "last": "B K", "last_bias": "1"}
_INPUTS = (Input("shots", "K D"), *(Input(*item) for item in _LAYERS.items()), mask("keys", "D"))
OP = Op(Signature("_feature_scores", _INPUTS, ("D",), scalar="rate"), layer_reference.feature_scores, backends=["cpp"])


def feature_scores(shots: Tensor, first: nn.Conv2d, second: nn.Conv2d, last: nn.Conv2d, dropout: nn.Dropout) -> Tensor:
    """(..., K, D) → (..., D)."""
    layers = first.weight[:, 0, :, 0], first.bias, second.weight[..., 0], second.bias, last.weight[0, ..., 0], last.bias
    return OP(shots, *layers, *keys_and_rate(dropout, (*shots.shape[:-2], shots.shape[-1])))
