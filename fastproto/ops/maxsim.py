"""Backward needs each query token's winners. Forward saves them only if they are no larger than the inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastproto import reference
from fastproto.backends import cpp
from fastproto.eager import maxsim as eager
from fastproto.ops.class_scores import METRIC_NUMBERS
from fastproto.ops.core.integers import as_integer, slots_for
from fastproto.ops.core.op import Op, check_call, register_composite
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.core.trial import Trial, unless_other_products_serve
from fastproto.reference.by_class import METRICS, check_choice
from fastproto.reference.dtypes import wide_dtype


def _formula(
    query: Tensor, support: Tensor, query_mask: Tensor | None, support_mask: Tensor | None, slots: Tensor, metric: str
) -> Tensor:
    return reference.maxsim(query, support, query_mask, support_mask, metric=metric, k=slots.shape[-1])


def _launch(kernel: str, args: Sequence[Any], *more: Tensor | None) -> None:
    query, support, query_mask, support_mask, slots, metric = args
    cpp.launch(f"maxsim.{kernel}", (query, support, METRIC_NUMBERS[metric], query_mask, support_mask, slots, *more))


def _search(args: Sequence[Any], scores: Tensor, room: Tensor) -> Tensor:
    """Fills the scores, and returns the winners as a view of their first slot, since an operand has three axes.

    They are stored in `room`, an int32 tensor that is resized for them.
    """
    winners = room.resize_(*scores.shape, args[0].shape[-2], args[4].shape[-1])[..., 0]
    _launch("forward", args, scores, winners)
    return winners


def _forward_cpp(args: Sequence[Any], outputs: Sequence[Tensor], save: bool) -> Tensor | None:
    query, support, _, _, slots, _ = args
    (scores,) = outputs
    if save and 4 * scores.numel() * query.shape[-2] * slots.shape[-1] <= query.nbytes + support.nbytes:
        return _search(args, scores, scores.new_empty(0, dtype=torch.int32))
    _launch("forward", args, scores, None)
    return None


def _gather(args: Sequence[Any], grad: Tensor, winners: Tensor, gradients: Sequence[Tensor | None]) -> None:
    positions = torch.arange(args[1].shape[-2], device=grad.device)
    for kernel, gradient in zip(("query_gradient", "support_gradient"), gradients, strict=True):
        if gradient is not None:
            _launch(kernel, args, winners, grad, positions, gradient)


def _backward_cpp(args: Sequence[Any], grads: Sequence[Tensor], needs: Sequence[bool], saved: Any) -> list[Tensor]:
    room = grads[0].new_empty(0, dtype=torch.int32)  # one for all chunks, since new ones would fragment the heap

    def of_chunk(needs: Sequence[bool], *operands: Any) -> list[Tensor | None]:
        *chunk, grad = operands
        chunk.append(args[-1])
        wide = [x.new_empty(x.shape, dtype=wide_dtype(x.dtype)) if needs[i] else None for i, x in enumerate(chunk[:2])]
        _gather(chunk, grad, _search(chunk, grad.new_empty(grad.shape), room), wide)
        return wide

    if saved is None:
        return eager.CHUNKS.backward(of_chunk, args[:-1], grads, needs[:2])
    gradients = [x.new_empty(x.shape) if needs[i] else None for i, x in enumerate(args[:2])]
    _gather(args, grads[0], saved, gradients)
    return [x for x in gradients if x is not None]


def _needs_bfloat16(dtype: torch.dtype, tf32: bool, options: Sequence[Any]) -> bool:
    return options[0] != "sqdist" and unless_other_products_serve(dtype, tf32, options)


def _is_decided(args: Sequence[Any], tolerance: float) -> Tensor:
    """Whether the last winner of each of a query's tokens is well ahead of the class's next token."""
    query, support, query_mask, support_mask, slots, metric = args
    k = slots.shape[-1]

    def best(count: int) -> Tensor:
        return eager.token_scores(query, support, None, support_mask, slots_for(count, query), metric)

    usual, more = best(k), best(k + 1)
    last = (usual - best(k - 1) if k > 1 else usual).nan_to_num(0, 0, 0)
    # A sum of many rounded products is far more exact than any one of them.
    is_close = (more != usual) & ((last - (more - usual)).abs() <= tolerance / 16 * (last.amax() - last.amin()))
    return ~(is_close if query_mask is None else is_close & query_mask.bool().unsqueeze(-1)).any(-2)


_INPUTS = (
    Input("query", "Q Tq D"),
    Input("support", "N Ts D"),
    mask("query_mask", "Q Tq"),
    mask("support_mask", "N Ts"),
)
_PUBLIC = Signature("maxsim", _INPUTS, ("Q N",))
_OP = Op(
    Signature("_maxsim", (*_INPUTS, Input("slots", "k", is_mask=True)), ("Q N",), widens=True, options="str metric"),
    _formula,
    eager=eager.PASSES,
    trial=Trial(
        {"Q": 5, "Tq": 30, "N": 2, "Ts": 100},
        tf32_switch="matmul",
        needs_bfloat16=_needs_bfloat16,
        is_decided=_is_decided,
    ),
    cpp_forward=_forward_cpp,
    cpp_backward=_backward_cpp,
)


def maxsim(
    query: Tensor,
    support: Tensor,
    query_mask: Tensor | None = None,
    support_mask: Tensor | None = None,
    *,
    metric: str = "dot",
    k: int = 1,
) -> Tensor:
    """Late interaction: over a query's tokens, the sum of each one's k greatest similarities with a class's tokens.

    For backward it keeps k winners for each query token and class, if they are no larger than the inputs. Otherwise it
    finds them again, a chunk at a time. The `torch` back end computes the padded tokens too, and holds the query
    tokens' scores of one chunk.

    Args:
        query: (..., Q, Tq, D).
        support: (..., N, Ts, D). The tokens of a class's shots are joined along Ts.
        query_mask: (..., Q, Tq), bool or integer; non-zero keeps a token.
        support_mask: (..., N, Ts).
        metric: "dot"; "cosine", which is 0 for a zero vector; or "sqdist", which is minus the squared distance.
        k: a class with fewer tokens sums those that it has. The first of equal tokens gets the gradient.

    Returns:
        (..., Q, N); float32 for half-precision inputs. A class with no kept token gets −inf. Against any other, a
        query with none gets 0.
    """
    check_call(_PUBLIC, (query, support, query_mask, support_mask))
    check_choice("maxsim", "metric", metric, METRICS)
    k = torch.sym_min(as_integer("maxsim", "k", k, least=1), support.shape[-2])
    return _OP(query, support, query_mask, support_mask, slots_for(k, query), metric)


register_composite(
    _PUBLIC,
    maxsim,
    '(Tensor query, Tensor support, Tensor? query_mask=None, Tensor? support_mask=None, *, str metric="dot", '
    "SymInt k=1) -> Tensor",
)
