from torch import Tensor

from fastproto import reference
from fastproto.eager import attention_pool as eager
from fastproto.ops.core.op import Op
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.core.trial import Trial

_INPUTS = (Input("x", "T D"), Input("logits", "T"), mask("mask", "T"))
_OP = Op(
    Signature("attention_pool", _INPUTS, ("D",)), reference.attention_pool, eager=eager.PASSES, trial=Trial({"T": 70})
)


def attention_pool(x: Tensor, logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """Σ_t softmax(logits)_t x_t over the kept tokens.

    Args:
        x: (..., T, D).
        logits: (..., T), before the softmax.
        mask: (..., T), bool or integer; non-zero keeps a token.

    Returns:
        (..., D); zeros where no token is kept.
    """
    return _OP(x, logits, mask)
