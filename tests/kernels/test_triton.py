"""What the interpreter cannot show: what the kernels compile to for a GPU, and how often."""

import itertools
import json

import pytest

from fastproto.diagnostics.cases import SPECS
from tests.support import thresholds
from tests.support.backends import python

pytestmark = pytest.mark.kernels

pytest.importorskip("triton")

SHARED_BYTES = {"sm_80": 101_376, "sm_89": 101_376, "sm_90": 232_448, "gfx942": 65_536}
# On sm_90 the tiles that reach the threshold for products take every register, and a few values wait in local memory
# between the loops.
SPILLED_BYTES_ON_SM_90 = 64

FLOAT, INTEGER = "float share", "integer for each float"
# The counts that miss their thresholds. They may not get worse.
SHORTFALLS = {
    # Widening a bfloat16 takes one integer instruction a number.
    ("weighted_sqdist._distances", "bfloat16"): {FLOAT: 0.6, INTEGER: 0.58},
    ("weighted_sqdist._query_gradient", "bfloat16"): {INTEGER: 0.29},
    ("weighted_sqdist._class_gradients", "bfloat16"): {INTEGER: 0.23},
    ("attended_sqdist._distances", "bfloat16"): {INTEGER: 0.33},
    # These also zero the masked shots, and step a pointer for each shot.
    ("attended_sqdist._logit_gradient", "float32"): {INTEGER: 0.23},
    ("attended_sqdist._logit_gradient", "bfloat16"): {FLOAT: 0.66, INTEGER: 0.4, "warps": 12},
    ("attended_sqdist._vector_gradients", "float32"): {FLOAT: 0.69, INTEGER: 0.22},
    ("attended_sqdist._vector_gradients", "bfloat16"): {FLOAT: 0.61, INTEGER: 0.42},
    # A result's loop sums over only 64 tokens. Only long queries take the forward loop of 253; sentences get 398.
    ("cross_attention._attention", "bfloat16"): {"multiply-adds": 253},
    ("cross_attention._gradients", "bfloat16"): {"multiply-adds": 385},
    # These gather the chosen rows, and so are bound by memory.
    ("chosen_pairs._query_gradient", "float32"): {FLOAT: 0.38, INTEGER: 0.94},
    ("chosen_pairs._query_gradient", "bfloat16"): {FLOAT: 0.32, INTEGER: 1.5},
    ("chosen_pairs._class_gradients", "float32"): {FLOAT: 0.49, INTEGER: 0.41},
    ("chosen_pairs._class_gradients", "bfloat16"): {FLOAT: 0.44, INTEGER: 0.7},
    # It gathers each filter's winning token, which is 1/T of a dense product's arithmetic.
    ("conv_max_pool._filter_gradients", "float32"): {FLOAT: 0.07, INTEGER: 11.8},
    ("conv_max_pool._filter_gradients", "bfloat16"): {FLOAT: 0.05, INTEGER: 14.3},
}
# The same for the rows of the table that are variants, in either dtype.
SHORTFALLS_OF_VARIANTS = {
    "chosen_pairs._query_gradient": {FLOAT: 0.28, INTEGER: 1.5},
    "chosen_pairs._class_gradients": {FLOAT: 0.32, INTEGER: 1.21},
    "conv_max_pool._filter_gradients": {FLOAT: 0.05, INTEGER: 13.5},
    # Each segment's winners are compared with every token, to make the product's one-hot factor.
    "conv_max_pool._token_gradient": {"multiply-adds": 265, "spills in the loop": 12},
}
SHORTFALLS_OF_MAXSIM = {
    "chosen_pairs._query_gradient": {FLOAT: 0.25, INTEGER: 1.95},
    "chosen_pairs._class_gradients": {FLOAT: 0.27, INTEGER: 1.76},
}


def compiled(*options):
    return json.loads(python("-m", "tests.support.compile_triton", "--json", *options, TRITON_INTERPRET=None).stdout)


def assert_fits(row, target):
    assert row["shared"] <= SHARED_BYTES[target], row
    assert row["spilled"] <= (SPILLED_BYTES_ON_SM_90 if target == "sm_90" and row["products"] else 0), row
    # The search's products only give bounds, from bfloat16 parts of any dtype.
    is_search = row["op"] == "nearest_prototypes" or (row["op"], row["variant"]) == ("class_scores", "max")
    assert row["tf32"] == (row["products"] and row["dtype"] == "tf32" and not is_search and target != "gfx942"), row
    if row["dtype"] != "tf32":
        assert row["half_cores"] == (row["products"] and (is_search or row["dtype"] != "float64")), row


@pytest.mark.parametrize("op", [spec.title for spec in SPECS])
@pytest.mark.slow
def test_the_thresholds_on_sm_90(op):
    rows = compiled("--ops", op)
    assert len({(row["phase"], row["dtype"], row["D"]) for row in rows}) == 8
    for row in rows:
        allowed = SHORTFALLS.get((row["kernel"], row["dtype"]), {})
        if row["variant"]:
            allowed = SHORTFALLS_OF_VARIANTS.get(row["kernel"], {})
        if op == "maxsim":
            allowed = SHORTFALLS_OF_MAXSIM.get(row["kernel"], {})
        for name, count in thresholds.misses(row).items():
            assert name in allowed, (name, count, row)
            assert thresholds.meets(name, count, allowed[name]), (name, count, row)
        assert_fits(row, "sm_90")


def compilations():
    """Each takes over a minute. The test above covers sm_90, and one other GPU is checked every time."""
    usual, rare = "float32 bfloat16", "tf32 float16 float64"
    every_time = [("sm_80", usual, 230)]
    for case in itertools.product(SHARED_BYTES, [usual, rare], [230, 768]):
        yield pytest.param(*case, marks=[] if case in every_time else [pytest.mark.slow])


@pytest.mark.parametrize(("target", "dtypes", "features"), list(compilations()))
def test_every_kernel_fits_its_gpu(target, dtypes, features):
    rows = compiled("--target", target, "--dtypes", *dtypes.split(), "--features", features)
    assert sum(row["products"] for row in rows) >= 20
    for row in rows:
        assert_fits(row, target)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
def test_shared_memory_does_not_grow_with_the_window(target):
    widest_unrolled, wide, wider = compiled("--target", target, "--axis", "W", "--sizes", 7, 15, 101)
    assert wide == wider <= widest_unrolled <= SHARED_BYTES[target]


@pytest.mark.parametrize(("axis", "sizes"), [("P", (5, 8)), ("K", (20, 1000)), ("k", (32, 128))])
@pytest.mark.slow
def test_shared_memory_does_not_grow_with_the_segments_or_the_shots(axis, sizes):
    few, many = compiled("--target", "sm_80", "--axis", axis, "--sizes", *sizes)
    assert many <= few <= SHARED_BYTES["sm_80"]


def test_200_episodes_of_random_sizes_compile_nothing_new():
    for name, (first, in_all) in compiled("--episodes", 200).items():
        assert 0 < first == in_all <= 4, name
