"""Prototypes with a copy in bytes, which a search reads in their place. Its results are `nearest_prototypes`' own."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.backends import cpp
from fastproto.ops.core.without_gradient import may_launch
from fastproto.ops.nearest_prototypes import checked_slots, search_in_pieces

_LEAST_PROTOTYPES = 2048
_LEAST_FEATURES = 64
_FACTS = 4  # numbers that quantise.h keeps of each vector
_ROWS_FOR_CENTRE = 1024


def is_worth_quantising(query: Tensor, prototypes: Tensor) -> bool:
    """Whether this search can use the bytes, and gains by them."""
    if not may_launch(query, prototypes) or prototypes.dim() != 2:
        return False
    is_large = len(prototypes) >= _LEAST_PROTOTYPES and prototypes.shape[1] >= _LEAST_FEATURES
    return is_large and torch.float64 not in (query.dtype, prototypes.dtype)


class QuantisedPrototypes(NamedTuple):
    prototypes: Tensor  # (N, D)
    centre: Tensor  # (D), from which they are measured
    codes: Tensor  # (N, words), four bytes in each
    facts: Tensor  # (N, 4), each one's step and norms

    @classmethod
    def of(cls, prototypes: Tensor) -> "QuantisedPrototypes":
        N, D = prototypes.shape
        sample = prototypes.detach()[:: -(-N // _ROWS_FOR_CENTRE)].float()
        centre = sample.where(sample.isfinite(), torch.nan).nanmean(0).nan_to_num(0, 0, 0)
        codes = prototypes.new_empty(N, -(-D // 64) * 16, dtype=torch.int32)
        facts = prototypes.new_empty(N, _FACTS, dtype=torch.float32)
        cpp.launch("quantise", [prototypes, centre, codes, facts])
        return cls(prototypes, centre, codes, facts)

    def nearest(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `nearest_prototypes(query, prototypes, k)`, where `is_worth_quantising`."""

        def search(
            query: Tensor, prototypes: Tensor, codes: Tensor, facts: Tensor, slots: Tensor
        ) -> tuple[Tensor, Tensor]:
            # PyTorch's own `broadcast_shapes` would import SymPy, which takes longer than most searches.
            shape = (*np.broadcast_shapes(query.shape[:-2], codes.shape[:-2]), query.shape[-2], len(slots))
            found = facts.new_empty(shape), facts.new_empty(shape, dtype=torch.int64)
            cpp.launch("nearest_prototypes.quantised", [query, prototypes, slots, self.centre, codes, facts, *found])
            return found

        slots = checked_slots(query, self.prototypes, None, k)
        return search_in_pieces(search, query, [self.prototypes, self.codes, self.facts], slots)
