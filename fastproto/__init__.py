"""Fused PyTorch ops for attention-based prototypical networks.

Q queries, N classes, K shots, T tokens, D features. `...` is any number of leading dimensions, which broadcast.
"""

import importlib
from typing import Any

from fastproto import moved, reference
from fastproto.backends import backend_for, use_backend
from fastproto.ops.attended_sqdist import attended_sqdist
from fastproto.ops.attention_pool import attention_pool
from fastproto.ops.conv_max_pool import conv_max_pool
from fastproto.ops.cross_attention import cross_attention
from fastproto.ops.group_by_class import group_by_class
from fastproto.ops.instance_scores import instance_scores
from fastproto.ops.masked_pool import masked_avg_pool, masked_max_avg_pool, masked_max_pool
from fastproto.ops.multi_cross_scores import multi_cross_scores
from fastproto.ops.nearest_prototypes import nearest_prototypes
from fastproto.ops.weighted_sqdist import weighted_sqdist

__version__ = "0.1.0"

moved.install()

__all__ = [
    "attended_sqdist",
    "attention_pool",
    "backend_for",
    "conv_max_pool",
    "cross_attention",
    "group_by_class",
    "instance_scores",
    "masked_avg_pool",
    "masked_max_avg_pool",
    "masked_max_pool",
    "multi_cross_scores",
    "nearest_prototypes",
    "reference",
    "use_backend",
    "weighted_sqdist",
]


def __getattr__(name: str) -> Any:
    """Lets `fastproto.models` and the like be used after a bare `import fastproto`, without slowing that import."""
    if name in ("compat", "data", "episodes", "models"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "FewShotClassifier":
        return importlib.import_module(f"{__name__}.episodes.prediction.classifier").FewShotClassifier
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
