"""MLMAN's ReLU, dropout, BiLSTM and pooling."""

import torch
from torch import Tensor, nn

from fastproto.ops.core.op import Op
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.layers.dropout import keys_and_rate
from fastproto.ops.layers.padded_lstm import padded_lstm
from fastproto.ops.masked_pool import masked_max_avg_pool
from fastproto.reference import layers

_FLOATS = {"x": "T E", "state_weights": "2 4H H", "input_weights": "2 4H E", "bias": "2 4H"}
_INPUTS = (*(Input(*item) for item in _FLOATS.items()), mask("mask", "T"), mask("keys", "T"))
OP = Op(Signature("_bilstm_pool", _INPUTS, ("2 H", "2 H"), scalar="rate"), layers.bilstm_pool)


def plain_bilstm_pool(x: Tensor, lstm: nn.LSTM, dropout: nn.Dropout, mask: Tensor) -> Tensor:
    """masked_max_avg_pool(lstm(dropout(ReLU(x)))): (..., T, E) → (..., 4H). The real tokens must come first."""
    mask = mask.expand(x.shape[:-1]).flatten(0, -2)
    states = padded_lstm(lstm, dropout(x.relu()).flatten(0, -3), mask)
    return masked_max_avg_pool(states, mask).view(*x.shape[:-2], -1)


def bilstm_pool(x: Tensor, lstm: nn.LSTM, dropout: nn.Dropout, mask: Tensor) -> Tensor:
    """`plain_bilstm_pool`, fused."""

    def both_directions(name: str) -> Tensor:
        return torch.stack([getattr(lstm, f"{name}_l0"), getattr(lstm, f"{name}_l0_reverse")])

    bias = both_directions("bias_ih") + both_directions("bias_hh")
    keys, rate = keys_and_rate(dropout, x.shape[:-1])
    maximum, mean = OP(x, both_directions("weight_hh"), both_directions("weight_ih"), bias, mask, keys, rate)
    return torch.cat([maximum, mean], -2).flatten(-2)
