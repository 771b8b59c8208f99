"""M problems of DeepEMD, each between two maps of T positions. An episode has one query for each class."""

import torch
from torch import Tensor
from torch.nn import functional

import fastproto
from fastproto.benchmarks.workload import Workload, shapes


def make(M: int, T: int, D: int) -> list[Tensor]:
    query, support = functional.normalize(torch.randn(2, M, T, D), dim=-1)
    return [1 - query @ support.mT, torch.rand(M, T) + 1e-3, torch.rand(M, T) + 1e-3]


def is_decided(*inputs: Tensor) -> Tensor:
    """Whether a problem has one best flow and one set of potentials: its gradients stay when its inputs are nudged."""
    nudges = [1e-6 * torch.randn_like(x) for x in inputs]
    gradients = []
    for sign in (1, -1):
        leaves = [(x.detach() + sign * nudge).requires_grad_() for x, nudge in zip(inputs, nudges, strict=True)]
        with torch.enable_grad():
            gradients.append(
                torch.cat([x.flatten(1) for x in torch.autograd.grad(fastproto.emd(*leaves).sum(), leaves)], 1)
            )
    return (gradients[0] - gradients[1]).abs().amax(1) < 1e-5


WORKLOAD = Workload(
    "emd",
    shapes(*({"M": M, "T": 25, "D": 640} for M in (25, 400, 900))),
    make,
    fastproto.emd,
    fastproto.reference.emd,  # a loop over SciPy's solver; PyTorch has no exact form
    algebra=(),
    compiled=(),
    flops=lambda cost, *_: 2 * cost.numel(),
    exact=fastproto.reference.emd,
    is_decided=is_decided,
)
