"""Chooses the form of MLMAN's two layers. It is chosen once, so that backward recomputes a chunk the same way."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fastproto.ops.core.op import runs_cpp
from fastproto.ops.layers.bilstm_pool import bilstm_pool, plain_bilstm_pool
from fastproto.ops.layers.match_tokens import match_tokens, plain_match_tokens


class MatchingLayers(NamedTuple):
    match_tokens: Callable[..., tuple[Tensor, Tensor]]
    bilstm_pool: Callable[..., Tensor]
    memory_saving: int  # how many times less than the plain layers they keep for backward


PLAIN = MatchingLayers(plain_match_tokens, plain_bilstm_pool, 1)
FUSED = MatchingLayers(match_tokens, bilstm_pool, 20)


def matching_layers_for(x: Tensor) -> MatchingLayers:
    return FUSED if runs_cpp(x) else PLAIN
