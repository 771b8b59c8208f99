"""What the interpreter cannot show: that the kernels compile for a GPU, and how often."""

import json

import pytest

from tests.backends import python
from tests.cases import SPECS, label

pytest.importorskip("triton")


@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_kernels_compile_once_for_all_sizes(spec):
    report = json.loads(python("-m", "tests.compile_triton", spec.name, TRITON_INTERPRET=None).stdout)
    assert 0 < report["one_call"] == report["any_size"]
    assert report["shared_memory"] <= 101_376
    assert not report["tf32"]
