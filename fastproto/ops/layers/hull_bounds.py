"""The lower bounds by which the attention heads prune their search. They have no gradient."""

import torch
from torch import Tensor

from fastproto.devices import products_are_exact
from fastproto.ops.core.execute import without_autocast
from fastproto.ops.core.op import Op, runs_cpp
from fastproto.ops.core.signature import Input, Signature
from fastproto.reference import layers

_NUMBERS_AT_ONCE = 1 << 21
_INPUTS = (Input("query", "Q D"), Input("planes", "N P D"), Input("offsets", "N P"))
OP = Op(Signature("_hull_bounds", _INPUTS, ("Q N",)), layers.hull_bounds)


@torch.no_grad()
def hull_bounds(query: Tensor, planes: Tensor, offsets: Tensor) -> Tensor:
    """(Q, D), (N, P, D), (N, P) → (Q, N), in no less than the inputs' precision."""
    if runs_cpp(query):
        return OP(query, planes, offsets)
    if query.device.type == "mps" and not products_are_exact():  # it has no float64
        return hull_bounds(query.cpu(), planes.cpu(), offsets.cpu()).to(query.device, query.dtype)
    dtype = query.dtype if products_are_exact() else torch.float64
    query = query.to(dtype)
    classes_at_once = max(1, _NUMBERS_AT_ONCE // (max(query.shape) * planes.shape[1]))
    chunks = zip(planes.split(classes_at_once), offsets.split(classes_at_once), strict=True)
    with without_autocast(query):
        return torch.cat([layers.hull_bounds(query, some.to(dtype), shifts.to(dtype)) for some, shifts in chunks], 1)
