"""Fused PyTorch ops for attention-based prototypical networks.

Q queries, N classes, K shots, T tokens, D features. `...` is any number of leading dimensions, which broadcast.
"""

from fastproto import reference
from fastproto.backends import backend_for, use_backend
from fastproto.ops.attended_sqdist import attended_sqdist
from fastproto.ops.group_by_class import group_by_class
from fastproto.ops.instance_scores import instance_scores
from fastproto.ops.masked_pool import masked_avg_pool, masked_max_avg_pool, masked_max_pool
from fastproto.ops.weighted_sqdist import weighted_sqdist

__version__ = "0.1.0"

__all__ = [
    "attended_sqdist",
    "backend_for",
    "group_by_class",
    "instance_scores",
    "masked_avg_pool",
    "masked_max_avg_pool",
    "masked_max_pool",
    "reference",
    "use_backend",
    "weighted_sqdist",
]
