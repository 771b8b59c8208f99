"""Private, and fused in C++ alone: MLMAN's cross-attention and the linear layer after it."""

from torch import Tensor, nn
from torch.nn.functional import linear

from fastproto import layer_reference
from fastproto.ops.op import Op
from fastproto.ops.signature import Input, Signature, mask

_FLOATS = {"query": "A D", "support": "B D", "query_terms": "A H", "support_terms": "B H", "weight": "H 3D"}
_INPUTS = (*(Input(*item) for item in _FLOATS.items()), mask("query_mask", "A"), mask("support_mask", "B"))
OP = Op(Signature("_match_tokens", _INPUTS, ("A H", "B H")), layer_reference.match_tokens, backends=["cpp"])


def match_tokens(
    query: Tensor, support: Tensor, project: nn.Linear, query_mask: Tensor, support_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """project([x; c; |x − c|; x ⊙ c]) for both sides' tokens x and their cross-attention c; zero on masked tokens.

    The first block of the layer applies once a sentence, not once a pair.
    """
    own, rest = project.weight.tensor_split([query.shape[-1]], 1)
    terms = (linear(x, own, project.bias) for x in (query, support))
    return OP(query, support, *terms, rest, query_mask, support_mask)
