from torch import Tensor

from fastproto import reference
from fastproto.eager import attended_sqdist as eager
from fastproto.ops.core.op import Op
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.core.trial import Trial

_INPUTS = (
    Input("query", "Q D"),
    Input("support", "N K D"),
    Input("logits", "Q N K"),
    Input("feature_scores", "N D", optional=True),
    mask("support_mask", "N K"),
)
_OP = Op(
    Signature("attended_sqdist", _INPUTS, ("Q N",), widens=True),
    reference.attended_sqdist,
    eager=eager.PASSES,
    trial=Trial({"Q": 19, "N": 3}),
)


def attended_sqdist(
    query: Tensor,
    support: Tensor,
    logits: Tensor,
    feature_scores: Tensor | None = None,
    support_mask: Tensor | None = None,
) -> Tensor:
    """`weighted_sqdist` from each query to its own prototype Σ_k softmax(logits)_k s_nk, which is never stored.

    Args:
        query: (..., Q, D).
        support: (..., N, K, D).
        logits: (..., Q, N, K), each query's attention to each shot, before the softmax.
        feature_scores: (..., N, D), of any sign; ones by default.
        support_mask: (..., N, K), bool or integer; non-zero keeps a shot.

    Returns:
        (..., Q, N); +inf for a class with no shot; float32 for half-precision inputs.
    """
    return _OP(query, support, logits, feature_scores, support_mask)
