import math

import pytest
import torch

from fastproto import multi_cross_scores
from fastproto.diagnostics.cases import SPECS
from tests.support.accuracy import check
from tests.support.backends import GPU, SLOW, python, running_on

(SPEC,) = (spec for spec in SPECS if spec.name == "multi_cross_scores")


def test_the_order_of_the_weights_blocks(device):
    query, support = torch.tensor([[0.5]], device=device), torch.tensor([[[-0.2]]], device=device)
    for weight, feature in zip(torch.eye(4, device=device), [-0.2, 0.5, 0.7, -0.1], strict=True):
        score = multi_cross_scores(query, support, weight[None], weight.new_ones(1))
        assert score.item() == pytest.approx(math.tanh(feature + 1), rel=1e-6)


def test_equal_features_pass_no_gradient_through_their_gap(device):
    query, support, weight, bias = SPEC.make(device=device)
    check(SPEC, [query.relu(), support.relu(), weight, bias])


@pytest.mark.parametrize("target", [*SLOW, *GPU])
def test_the_gpu_backward_in_chunks(target, monkeypatch):
    with running_on(target) as device:
        monkeypatch.setattr("fastproto.kernels.chunks.SLOPES_AT_ONCE", 8)
        sizes = {"Q": 2, "N": 1, "K": 3, "D": 4, "H": 2}
        check(SPEC, SPEC.make(sizes, [(3,), (), (), ()], device=device))
        check(SPEC, SPEC.make(sizes, [(1,), (2,), (), ()], torch.float16, device=device))


@pytest.mark.lengthy
def test_memory_at_a_thousand_queries_and_classes():
    """D and H are small to be quick; one Q × N × K × D tensor would still take 640 MB."""
    script = """
import torch, fastproto
from fastproto.benchmarks.machine import peak_bytes
args = [torch.randn(shape, requires_grad=True) for shape in [(1000, 32), (1000, 5, 32), (32, 128), (32,)]]
print(peak_bytes(lambda: fastproto.multi_cross_scores(*args).sum().backward(), "cpu"))
"""
    peak = python("-c", script).stdout.strip()
    if peak == "None":
        pytest.skip("this system cannot reset a process's peak memory")
    assert int(peak) < 100e6
