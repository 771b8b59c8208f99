"""fastproto works with a PyTorch that has dropped the private names."""

import pytest

from tests.support.backends import python

# PyTorch needs the names itself, so they are hidden only while fastproto looks for them.
PROGRAM = """
import importlib.util, sys, torch
from torch.autograd import forward_ad, profiler

spec = importlib.util.spec_from_file_location("fastproto.torch_internals", "fastproto/torch_internals.py")
internals = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
with __import__("pytest").MonkeyPatch.context() as patch:
    for owner, name in [(torch, "_C"), (torch, "_foreach_add_"), (forward_ad, "_current_level")]:
        patch.delattr(owner, name)
    patch.delattr(torch, "_foreach_mul_")
    patch.delattr(profiler, "_is_profiler_enabled")
    patch.setattr(torch.Tensor, "_indices", None)
    spec.loader.exec_module(internals)

import fastproto
from fastproto.data import synthetic_sample
from fastproto.diagnostics.accuracy import worst
from fastproto.diagnostics.cases import SPECS
from fastproto.episodes import evaluate, train

assert not internals.can_skip_dispatcher([torch.ones(1)]) and internals.EXTENSION_FILE is None
for backend in ("cpp", "torch", "reference"):
    with fastproto.use_backend(backend):
        assert all(worst(spec, spec.make())[0] <= 1 for spec in SPECS)
x, y = torch.randn(3, 4), torch.randn(2, 4)
with forward_ad.dual_level():
    tangent = forward_ad.unpack_dual(fastproto.weighted_sqdist(forward_ad.make_dual(x, torch.ones(3, 4)), y)).tangent
torch.testing.assert_close(tangent, 2 * (x[:, None] - y).sum(-1))
with torch.autocast("cpu"), fastproto.use_backend("reference"):
    assert fastproto.cross_attention(x, y)[0].dtype == torch.float32
totals = [torch.ones(2)]
internals.add_each(totals, [torch.ones(2)])
assert totals[0].tolist() == [2, 2]
seen, unseen = synthetic_sample()
print(evaluate(unseen, train(seen, "hatt", steps=200, batch=1, way=10), episodes=20).accuracy)
"""


@pytest.mark.kernels
def test_the_public_ways_give_the_same_results():
    assert float(python("-c", PROGRAM).stdout) > 0.9
