from torch import Tensor

from fastproto import reference
from fastproto.eager import cross_attention as eager
from fastproto.ops import attention_on_cpu
from fastproto.ops.core.op import Op
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.core.trial import Trial, unless_other_products_serve

_INPUTS = (Input("query", "Tq D"), Input("support", "Ts D"), mask("query_mask", "Tq"), mask("support_mask", "Ts"))
_OP = Op(
    Signature("cross_attention", _INPUTS, ("Tq D", "Ts D"), scalar="scale"),
    reference.cross_attention,
    eager=eager.PASSES,
    trial=Trial({"Tq": 70, "Ts": 140}, tf32_switch="matmul", needs_bfloat16=unless_other_products_serve),
    cpp_forward=attention_on_cpu.forward,
    cpp_backward=attention_on_cpu.backward,
)


def cross_attention(
    query: Tensor,
    support: Tensor,
    query_mask: Tensor | None = None,
    support_mask: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Attention in both directions, from the one matrix of scores A = scale · Q Sᵀ.

    For every pair of Q queries and N classes, pass shapes (Q, 1, Tq, D) and (1, N, Ts, D).

    A is kept for backward only where it is no larger than the inputs. On the CPU, long sequences take up to about 35 MB
    a thread, and twice that in float64. Threads that share one pair also hold the results of their pieces.

    Args:
        query: (..., Tq, D).
        support: (..., Ts, D).
        query_mask: (..., Tq), bool or integer; non-zero keeps a token.
        support_mask: (..., Ts).
        scale: a plain number.

    Returns:
        softmax(A) S, (..., Tq, D), and softmax(Aᵀ) Q, (..., Ts, D). Masked rows are zero, as are all rows where the
        other side keeps nothing.
    """
    if not isinstance(scale, (int, float)):
        raise TypeError(
            f"cross_attention: scale must be a number, got {type(scale).__name__}; multiply query by a learnt scale"
        )
    return _OP(query, support, query_mask, support_mask, float(scale))
