"""The grid and offset arithmetic of both GPU back ends, on shapes too large to run whole.

Only the programs at a grid's two ends run, and the pages that nothing writes cost no memory.
"""

import inspect
import statistics

import pytest
import torch

import fastproto
from fastproto.benchmarks.suite import WORKLOADS
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import SPECS
from tests.support import emulation
from tests.support.accuracy import check, label
from tests.support.backends import SLOW, running_on

pytestmark = pytest.mark.kernels

UNPOISONED = torch.Tensor.new_empty


@pytest.fixture(params=SLOW)
def ends(request):
    """Gives a function that sets how many programs run at each end of a grid, and returns the grids as they come."""
    with running_on(request.param), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", UNPOISONED)
        if request.param == "triton-interpreter":
            yield lambda count: _limit_triton(patch, count)
        else:
            yield _limit_emulation
            emulation.variable("ends").value = -1


def _limit_emulation(count):
    emulation.variable("ends").value, emulation.variable("launches").value = count, 0
    return lambda: emulation.variable("grids", 64)[: emulation.variable("launches").value]


def _limit_triton(patch, count):
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    from fastproto.kernels.common import batch

    patch.setattr("fastproto.devices.gpu_memory", lambda device: 80_000_000_000)
    patch.setattr(batch, "_describe", inspect.unwrap(batch._describe))  # its cache knows the CPU's own memory
    grids, run_all = [], InterpretedFunction.__getitem__

    def run_ends(kernel, grid):
        def run(*args, **kwargs):
            grids.append(grid[0])
            chosen = sorted({*range(min(count, grid[0])), *range(max(0, grid[0] - count), grid[0])})
            patch.setattr(
                InterpreterBuilder,
                "set_grid_idx",
                lambda builder, x, *_: setattr(builder, "grid_idx", (chosen[x], 0, 0)),
            )
            if chosen:
                run_all(kernel, (len(chosen),))(*args, **kwargs)

        return run

    patch.setattr(InterpretedFunction, "__getitem__", run_ends)
    return lambda: grids


def test_offsets_past_two_to_the_31(ends):
    ends(8)
    x = torch.empty(8193, 512, 512, dtype=torch.float16)
    x[-1] = torch.randn(512, 512)
    assert torch.equal(fastproto.masked_max_pool(x)[-1], x[-1].amax(0))


def test_more_programs_than_a_grid_holds(ends):
    grids, rows = ends(1), (1 << 31) + 5
    x = torch.empty(rows, 1, 1, dtype=torch.float16)
    x[0], x[-1] = 3, 7
    assert fastproto.masked_max_pool(x)[[0, -1]].tolist() == [[3], [7]]
    assert sum(grids()) == rows
    assert max(grids()) < 1 << 31


def test_a_result_of_more_than_two_to_the_31_elements(ends):
    ends(1)
    query, prototypes = torch.randn(47_001, 2), torch.randn(47_003, 2)
    corner = fastproto.weighted_sqdist(query, prototypes)[-1:, -1:]
    torch.testing.assert_close(corner, fastproto.reference.weighted_sqdist(query[-1:], prototypes[-1:]))


def test_75_000_pairs(ends):
    ends(1)
    query, support = torch.randn(500, 1, 3, 5), torch.randn(1, 150, 4, 5)
    last = [x[-1, -1] for x in fastproto.cross_attention(query, support)]
    torch.testing.assert_close(last, list(fastproto.reference.cross_attention(query[-1, 0], support[0, -1])))


@pytest.mark.parametrize("spec", SPECS, ids=label)
@pytest.mark.parametrize("target", SLOW)
def test_strides_past_two_to_the_31(spec, target):
    """Each argument's first dimension spans more than 2³¹ elements, with strides that fit in 32 bits."""
    args = spec.make(dict.fromkeys(spec.axes, 3), dtype=torch.float16)
    for i, x in enumerate(args):
        strides = ((1 << 30) + 64, *x.stride()[1:]) if len(x) == 3 else x.stride()
        args[i] = torch.empty_strided(x.shape, strides, dtype=x.dtype).copy_(x)
    with running_on(target):
        check(spec, args)


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "instance_attention"])
def test_few_launches_at_5_way_and_a_full_gpu_at_large_size(ends, name):
    workload = WORKLOADS[name]
    for size in ("5-way", "large"):
        grids = ends(0)
        evaluate(workload.fused, workload.make(**workload.shapes[size]))
        if size == "5-way":
            assert len(grids()) <= 14
        else:
            assert min(grids()[0], statistics.median_low(grids())) >= 132  # the smallest only add up pieces


@pytest.mark.parametrize("name", ["weighted_sqdist", "instance_scores", "attended_sqdist", "multi_cross_scores"])
@pytest.mark.parametrize(("Q", "N"), [(25, 5000), (5000, 25), (1000, 1000)])
def test_a_long_sum_is_cut_up_to_fill_the_gpu(ends, name, Q, N):
    (spec,) = (spec for spec in SPECS if spec.name == name)
    grids = ends(0)
    evaluate(spec.op, spec.make({"Q": Q, "N": N, "K": 1, "D": 230, "H": 8}))
    assert sum(grid >= 132 for grid in grids()) >= 3, grids()
