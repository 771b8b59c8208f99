"""The names that `fastproto` itself offers. Importing this registers the ops with PyTorch."""

from fastproto import reference
from fastproto.backends import backend_for, use_backend
from fastproto.ops.attended_sqdist import attended_sqdist
from fastproto.ops.attention_pool import attention_pool
from fastproto.ops.class_scores import class_scores
from fastproto.ops.conv_max_pool import conv_max_pool
from fastproto.ops.cross_attention import cross_attention
from fastproto.ops.emd import emd
from fastproto.ops.group_by_class import group_by_class
from fastproto.ops.instance_scores import instance_scores
from fastproto.ops.masked_pool import masked_avg_pool, masked_max_avg_pool, masked_max_pool
from fastproto.ops.maxsim import maxsim
from fastproto.ops.multi_cross_scores import multi_cross_scores
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.ops.segment_pool import segment_pool
from fastproto.ops.weighted_sqdist import weighted_sqdist

__all__ = [
    "attended_sqdist",
    "attention_pool",
    "backend_for",
    "class_scores",
    "conv_max_pool",
    "cross_attention",
    "emd",
    "group_by_class",
    "instance_scores",
    "masked_avg_pool",
    "masked_max_avg_pool",
    "masked_max_pool",
    "maxsim",
    "multi_cross_scores",
    "nearest_prototypes",
    "reference",
    "segment_pool",
    "use_backend",
    "weighted_sqdist",
]
