"""Cross-attention of sequences that take several blocks, and that the threads share."""

import pytest
import torch

from fastproto.backends import cpp
from fastproto.diagnostics.accuracy import worst
from fastproto.diagnostics.cases import SPECS
from tests.support.backends import CPP, running_on

(SPEC,) = (spec for spec in SPECS if spec.name == "cross_attention")


@pytest.mark.kernels
@pytest.mark.parametrize("target", CPP)
@pytest.mark.parametrize(("Tq", "Ts"), [(800, 301), (290, 1001), (1030, 1100)])
@pytest.mark.parametrize("masked", ["nothing", "some", "a whole piece", "a whole side"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_share_one_pair(target, Tq, Ts, masked, dtype, threads, monkeypatch):
    threads(3)
    masks = [None if masked == "nothing" else torch.rand(T) < 0.9 for T in (Tq, Ts)]
    if masked == "a whole piece":
        masks[Ts > Tq][:400] = False
    if masked == "a whole side":
        masks[0][:] = False
    kernels = []
    launch = cpp.launch
    monkeypatch.setattr(cpp, "launch", lambda kernel, *rest: (kernels.append(kernel), launch(kernel, *rest)))
    with running_on(target):
        share, where = worst(SPEC, [torch.randn(Tq, 120, dtype=dtype), torch.randn(Ts, 120, dtype=dtype), *masks, 0.2])
    assert share <= 1, where
    assert {name.partition(".")[2] for name in kernels} == {"piece", "statistics", "gradients"}
