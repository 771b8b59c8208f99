"""MLMAN's cross-attention and the linear layer after it."""

from torch import Tensor, nn
from torch.nn.functional import linear

from fastproto.ops.core.op import Op
from fastproto.ops.core.signature import Input, Signature, mask
from fastproto.ops.cross_attention import cross_attention
from fastproto.reference import layers

_FLOATS = {"query": "A D", "support": "B D", "query_terms": "A H", "support_terms": "B H", "weight": "H 3D"}
_INPUTS = (*(Input(*item) for item in _FLOATS.items()), mask("query_mask", "A"), mask("support_mask", "B"))
OP = Op(Signature("_match_tokens", _INPUTS, ("A H", "B H")), layers.match_tokens)


def project_with_context(x: Tensor, context: Tensor, project: nn.Linear) -> Tensor:
    """project([x; context; |x − context|; x ⊙ context]). The first block applies once a sentence, not a pair."""
    own_block, *other_blocks = project.weight.chunk(4, 1)
    total = linear(x, own_block, project.bias)
    for features, block in zip([context, (x - context).abs(), x * context], other_blocks, strict=True):
        total = total + linear(features, block)
    return total


def plain_match_tokens(
    query: Tensor, support: Tensor, project: nn.Linear, query_mask: Tensor, support_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """`project_with_context` for both sides' tokens, whose context is their cross-attention."""
    for_query, for_support = cross_attention(query, support, query_mask, support_mask)
    return project_with_context(query, for_query, project), project_with_context(support, for_support, project)


def match_tokens(
    query: Tensor, support: Tensor, project: nn.Linear, query_mask: Tensor, support_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """`plain_match_tokens`, fused. Masked tokens come out as zeros."""
    own_block, other_blocks = project.weight.tensor_split([query.shape[-1]], 1)
    query_terms = linear(query, own_block, project.bias)
    support_terms = linear(support, own_block, project.bias)
    return OP(query, support, query_terms, support_terms, other_blocks, query_mask, support_mask)
