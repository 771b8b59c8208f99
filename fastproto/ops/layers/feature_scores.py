"""The three convolutions of feature attention."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastproto.devices import chunk_size
from fastproto.ops.core.op import Op, runs_cpp
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.layers.dropout import keys_and_rate
from fastproto.reference import layers

_NUMBERS_AT_ONCE = 1 << 23  # in the widest layer of the plain path

_LAYERS = {"first": "A K", "first_bias": "A", "second": "B A K", "second_bias": "B", "last": "B K", "last_bias": "1"}
_INPUTS = (Input("shots", "K D"), *(Input(*item) for item in _LAYERS.items()), mask("keys", "D"))
OP = Op(Signature("_feature_scores", _INPUTS, ("D",), scalar="rate"), layers.feature_scores)


def feature_scores(shots: Tensor, first: nn.Conv2d, second: nn.Conv2d, last: nn.Conv2d, dropout: nn.Dropout) -> Tensor:
    """(..., K, D) → (..., D)."""
    if not runs_cpp(shots):
        return _plain(shots, first, second, last, dropout)
    keys, rate = keys_and_rate(dropout, (*shots.shape[:-2], shots.shape[-1]))
    first_layer = first.weight[:, 0, :, 0], first.bias
    second_layer = second.weight[..., 0], second.bias
    last_layer = last.weight[0, ..., 0], last.bias
    return OP(shots, *first_layer, *second_layer, *last_layer, keys, rate)


def _plain(shots: Tensor, first: nn.Conv2d, second: nn.Conv2d, last: nn.Conv2d, dropout: nn.Dropout) -> Tensor:
    K, D = shots.shape[-2:]

    def scores_of(classes: Tensor) -> Tensor:
        hidden = first(classes.unsqueeze(1)).contiguous(memory_format=torch.channels_last).relu()
        # With an even K the map grows to K + 2 rows, of which the last layer reads the first K.
        hidden = second(hidden)[:, :, :K].relu()
        return last(dropout(hidden)).relu().flatten(1)

    classes_at_once = max(1, chunk_size(_NUMBERS_AT_ONCE, shots.device) // (second.out_channels * K * D))
    chunks = shots.reshape(-1, K, D).split(classes_at_once)
    if len(chunks) == 1:
        scores = scores_of(chunks[0])
    elif torch.is_grad_enabled():  # without recomputation, autograd would keep every chunk's layers
        scores = torch.cat([checkpoint(scores_of, chunk, use_reentrant=False) for chunk in chunks])
    else:
        scores = torch.cat([scores_of(chunk) for chunk in chunks])
    return scores.reshape(*shots.shape[:-2], D)
