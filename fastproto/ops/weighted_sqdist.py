from torch import Tensor

from fastproto import reference
from fastproto.eager import weighted_sqdist as eager
from fastproto.ops.core.op import Op
from fastproto.ops.core.signature import Input, Signature
from fastproto.ops.core.trial import Trial

_INPUTS = (Input("query", "Q D"), Input("prototypes", "N D"), Input("feature_scores", "N D", optional=True))
_OP = Op(
    Signature("weighted_sqdist", _INPUTS, ("Q N",), widens=True),
    reference.weighted_sqdist,
    eager=eager.PASSES,
    trial=Trial({"Q": 19, "N": 70}),
)


def weighted_sqdist(query: Tensor, prototypes: Tensor, feature_scores: Tensor | None = None) -> Tensor:
    """Σ_d z_nd (q_d − c_nd)² for every query q and prototype c. Equal vectors are at distance exactly 0.

    Args:
        query: (..., Q, D).
        prototypes: (..., N, D).
        feature_scores: z, (..., N, D), of any sign; ones by default.

    Returns:
        (..., Q, N); float32 for half-precision inputs.
    """
    return _OP(query, prototypes, feature_scores)
