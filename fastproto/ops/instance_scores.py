from torch import Tensor

from fastproto import reference
from fastproto.eager import instance_scores as eager
from fastproto.ops.core.op import Op
from fastproto.ops.core.signature import Input, Signature
from fastproto.ops.core.trial import Trial

_INPUTS = (Input("query", "Q D"), Input("support", "N K D"))
_OP = Op(
    Signature("instance_scores", _INPUTS, ("Q N K",), widens=True),
    reference.instance_scores,
    eager=eager.PASSES,
    trial=Trial({"Q": 9, "N": 7, "K": 5}),
)


def instance_scores(query: Tensor, support: Tensor) -> Tensor:
    """Σ_d tanh(q_d s_nkd) for every query q and shot s: the logits of Proto-HATT's instance attention.

    Args:
        query: (..., Q, D).
        support: (..., N, K, D).

    Returns:
        (..., Q, N, K); float32 for half-precision inputs.
    """
    return _OP(query, support)
