"""Private, and fused in C++ alone: MLMAN's ReLU, dropout, BiLSTM and pooling."""

from typing import Any

import torch
from torch import Tensor, nn

from fastproto import layer_reference
from fastproto.ops.dropout import keys_and_rate
from fastproto.ops.op import Op
from fastproto.ops.signature import Input, Signature, mask

_FLOATS = {"x": "T E", "state_weights": "2 4H H", "input_weights": "2 4H E", "bias": "2 4H"}
_INPUTS = (*(Input(*item) for item in _FLOATS.items()), mask("mask", "T"), mask("keys", "T"))
OP = Op(
    Signature("_bilstm_pool", _INPUTS, ("2 H", "2 H"), scalar="rate"), layer_reference.bilstm_pool, backends=["cpp"]
)


def bilstm_pool(x: Tensor, lstm: Any, dropout: nn.Dropout, mask: Tensor) -> Tensor:
    """masked_max_avg_pool(lstm(dropout(ReLU(x)))), for an `nn.LSTM` that sees the kept tokens alone: (..., 4H)."""
    for_input, for_state, bias, more_bias = (
        torch.stack([getattr(lstm, f"{name}_l0"), getattr(lstm, f"{name}_l0_reverse")])
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    pooled = OP(x, for_state, for_input, bias + more_bias, mask, *keys_and_rate(dropout, x.shape[:-1]))
    return torch.cat(pooled, -2).flatten(-2)
