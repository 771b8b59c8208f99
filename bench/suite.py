"""All the workloads, by name."""

from bench import attended_sqdist, instance_scores, masked_pool, weighted_sqdist

MODULES = (masked_pool, weighted_sqdist, instance_scores, attended_sqdist)
WORKLOADS = {workload.name: workload for module in MODULES for workload in module.WORKLOADS}
