"""What the interpreter cannot show: what the kernels compile to for a GPU, and how often."""

import json

import pytest

from tests.backends import python

pytest.importorskip("triton")


def compiled(*options):
    return json.loads(python("-m", "tests.compile_triton", "--json", *options, TRITON_INTERPRET=None).stdout)


@pytest.mark.parametrize("dtypes", ["float32 tf32 float64", "bfloat16 float16"])
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_to_what_it_should(target, dtypes):
    rows = compiled("--targets", target, "--dtypes", *dtypes.split())
    assert sum(row["products"] for row in rows) >= 20
    for row in rows:
        assert row["shared"] <= 101_376, row
        assert row["spilled"] == 0, row
        assert row["tf32"] == (row["products"] and row["dtype"] == "tf32" and target != "gfx942"), row
        assert row["half_cores"] == (row["products"] and row["dtype"].endswith("16")), row


def test_200_episodes_of_random_sizes_compile_nothing_new():
    for name, (first, in_all) in compiled("--episodes", 200).items():
        assert 0 < first == in_all <= 6, name
