"""Private, without gradient, and fused in C++ alone: the lower bounds by which attention heads prune."""

import torch
from torch import Tensor

from fastproto import layer_reference
from fastproto.ops.execute import without_autocast
from fastproto.ops.op import Op, runs_cpp
from fastproto.ops.signature import Input, Signature

_NUMBERS_AT_ONCE = 1 << 21
_INPUTS = (Input("query", "Q D"), Input("planes", "N P D"), Input("offsets", "N P"))
OP = Op(Signature("_hull_bounds", _INPUTS, ("Q N",)), layer_reference.hull_bounds, backends=["cpp"])


def _products_are_exact() -> bool:
    """Whether PyTorch's float32 products are computed in float32."""
    switches = torch.backends, torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    return all(getattr(switch, "fp32_precision", "none") in ("none", "ieee") for switch in switches)


@torch.no_grad()
def hull_bounds(query: Tensor, planes: Tensor, offsets: Tensor) -> Tensor:
    """(Q, D), (N, P, D), (N, P) → (Q, N), in no less than the inputs' precision."""
    if runs_cpp(query):
        return OP(query, planes, offsets)
    dtype = query.dtype if _products_are_exact() else torch.float64
    size = max(1, _NUMBERS_AT_ONCE // (max(query.shape) * planes.shape[1]))
    with without_autocast(query):
        parts = zip(planes.split(size), offsets.split(size), strict=True)
        return torch.cat([OP.formula(*(x.to(dtype) for x in (query, *part))) for part in parts], 1)
