"""All the workloads, by name."""

from bench import (
    attended_sqdist,
    attention_pool,
    conv_max_pool,
    cross_attention,
    instance_scores,
    masked_pool,
    multi_cross_scores,
    weighted_sqdist,
)

MODULES = (
    masked_pool,
    weighted_sqdist,
    instance_scores,
    attended_sqdist,
    attention_pool,
    cross_attention,
    multi_cross_scores,
    conv_max_pool,
)
WORKLOADS = {workload.name: workload for module in MODULES for workload in module.WORKLOADS}
