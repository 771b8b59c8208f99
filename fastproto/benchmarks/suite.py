"""All the workloads, by name."""

from fastproto.benchmarks.workloads import (
    attended_sqdist,
    attention_pool,
    class_scores,
    conv_max_pool,
    cross_attention,
    emd,
    instance_scores,
    masked_pool,
    maxsim,
    multi_cross_scores,
    nearest_prototypes,
    pcnn,
    segment_pool,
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
    pcnn,
    class_scores,
    segment_pool,
    maxsim,
)
WORKLOADS = {workload.name: workload for module in MODULES for workload in module.WORKLOADS}
# The others run only when they are named. On a CPU, `bench.classes` times the search against stronger rivals.
ALL_WORKLOADS = WORKLOADS | {
    workload.name: workload
    for workload in [
        *nearest_prototypes.WORKLOADS,
        cross_attention.PAIRED,
        class_scores.SOFT_NEAREST,
        maxsim.COLBERT,
        emd.WORKLOAD,
    ]
}
WITH_GPU_KERNELS = [name for name in ALL_WORKLOADS if name != "emd"]
