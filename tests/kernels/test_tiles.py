"""The Triton kernels in the interpreter, beyond one tile: loops in pieces, batches in chunks, and growth with D."""

import pytest
import torch

from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import BY_TITLE, SPECS
from tests.support.accuracy import check, label
from tests.support.backends import running_on

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpreterBuilder

from fastproto.kernels import tiles
from fastproto.kernels.common import batch, pieces

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def interpreter():
    with running_on("triton-interpreter"):
        yield


@pytest.fixture
def small_tiles(monkeypatch):
    """No tile is longer than 16, so that small inputs take the paths of long ones."""
    for kernel, row in tiles.TABLE.items():
        sizes = {name: min(size, 16) if name.startswith("BLOCK") else size for name, size in row.base.items()}
        monkeypatch.setitem(tiles.TABLE, kernel, tiles.Tiles(sizes))
    tiles.options.cache_clear()
    yield
    tiles.options.cache_clear()


LONG = [
    *((name, {"T": 530, "D": 5}) for name in ("masked_max_avg_pool", "attention_pool")),
    ("weighted_sqdist", {"Q": 3, "N": 135, "D": 18}),
    ("weighted_sqdist", {"Q": 135, "N": 3, "D": 18}),
    ("nearest_prototypes", {"Q": 18, "N": 135, "D": 18}),
    ("instance_scores", {"Q": 3, "N": 35, "K": 2, "D": 18}),
    ("instance_scores", {"Q": 70, "N": 1, "K": 3, "D": 18}),
    ("attended_sqdist", {"Q": 2, "N": 130, "K": 2, "D": 3}),
    ("attended_sqdist", {"Q": 130, "N": 1, "K": 2, "D": 3}),
    ("attended_sqdist", {"Q": 3, "N": 2, "K": 23, "D": 18}),
    ("cross_attention", {"A": 35, "B": 40, "D": 18}),
    ("cross_attention", {"A": 70, "B": 67, "D": 5}),
    ("cross_attention", {"A": 3, "B": 70, "D": 5}),
    ("multi_cross_scores", {"Q": 11, "N": 9, "K": 3, "D": 18, "H": 19}),
    ("conv_max_pool", {"T": 135, "E": 18, "D": 19, "R": 1}),
    ("conv_max_pool:segments", {"T": 135, "E": 5, "D": 19, "R": 0}),
    *((f"class_scores:{variant}", {"Q": 18, "N": 7, "K": 5, "D": 18}) for variant in ("topk", "logsumexp")),
    *((f"class_scores:{variant}", {"Q": 3, "N": 2, "K": 50, "D": 5}) for variant in ("topk", "logsumexp")),
    ("class_scores:max", {"Q": 3, "T": 140, "D": 18}),
    ("maxsim", {"Q": 7, "P": 5, "N": 2, "K": 40, "D": 18}),
    ("maxsim", {"Q": 2, "P": 40, "N": 2, "K": 5, "D": 5}),
    *((f"segment_pool:{reduce}", {"T": 400, "D": 5}) for reduce in ("mean", "max")),
]


@pytest.mark.parametrize(("name", "sizes"), LONG, ids=label)
def test_several_tiles_and_pieces(small_tiles, name, sizes):
    check(BY_TITLE[name], BY_TITLE[name].make(sizes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_pieces_that_each_hold_several_tiles(small_tiles, monkeypatch, dtype):
    monkeypatch.setattr(pieces, "WARPS_TO_FILL_A_GPU", 80)
    spec = BY_TITLE["cross_attention"]
    check(spec, spec.make({"A": 70, "B": 67, "D": 5}, dtype=dtype))


def test_the_filters_gradient_in_pieces_of_the_batch():
    spec = BY_TITLE["conv_max_pool"]
    check(spec, spec.make({"T": 3, "E": 2, "D": 3, "R": 1}, (65,)))


@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_a_batch_in_chunks(monkeypatch, spec):
    monkeypatch.setattr(batch, "MOST_ELEMENTS", 2)
    batch._describe.cache_clear()
    try:
        check(spec, spec.make(spec.tiny(), [(3, 1) if i % 2 else (1, 2) for i in range(len(spec.args))]))
    finally:
        batch._describe.cache_clear()


@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_work_grows_with_d_and_no_faster(monkeypatch, spec):
    """Each launch's loads, stores and arithmetic, counted by the element. 768 is 3.34 times 230."""
    work = []

    def counted(method, size):
        original = getattr(InterpreterBuilder, method)

        def call(builder, *args, **kwargs):
            work[-1] += size(*args)
            return original(builder, *args, **kwargs)

        monkeypatch.setattr(InterpreterBuilder, method, call)

    for method in ("create_masked_load", "create_masked_store", "binary_op", "unary_op", "create_fma"):
        counted(method, lambda first, *_: first.data.size)
    counted("create_dot", lambda a, b, *_: a.data.size * b.data.shape[-1] // 16)  # tensor cores do 16 times as much
    monkeypatch.setattr(InterpreterBuilder, "set_grid_dim", _starting_a_launch(work))

    sizes = {"Q": 8, "N": 4, "K": 2, "T": 8, "A": 8, "B": 8, "R": 0, "H": 8, "E": 16}
    for D in (230, 768):
        evaluate(spec.op, spec.make({axis: (sizes | {"D": D})[axis] for axis in spec.axes}))
    at_230, at_768 = work[: len(work) // 2], work[len(work) // 2 :]
    assert 1.5 < max(large / small for small, large in zip(at_230, at_768, strict=True)) <= 3.8


def _starting_a_launch(work):
    original = InterpreterBuilder.set_grid_dim
    return lambda builder, *grid: (work.append(0), original(builder, *grid))
