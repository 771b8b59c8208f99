"""FRN's fused product, against its formula."""

import pytest
import torch

from fastproto.diagnostics.accuracy import evaluate
from fastproto.ops.layers import projected_squares as layer
from tests.ops.test_layers import check, cpp  # noqa: F401
from tests.ops.test_ops import restrided

pytestmark = pytest.mark.usefixtures("cpp")


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (400, 3, 125, 40), (7, 2, 300, 800), (50, 60, 5, 9), (0, 2, 3, 4)])
def test_sizes(sizes):
    Q, N, P, D = sizes
    check(layer, [torch.randn(Q, D), torch.randn(N, P, D)])


@pytest.mark.parametrize("batches", [((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,))], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_strides_batches_and_threads(threads, batches, count):
    threads(count)
    query, planes = torch.randn(*batches[0], 40, 790).double(), torch.randn(*batches[1], 2, 140, 790).double()
    args = [restrided(query, "transposed"), restrided(planes, "sliced")]
    actual, grads = evaluate(layer.OP, args)
    torch.testing.assert_close(actual, evaluate(layer.OP.formula, args, grads)[0])


@pytest.mark.parametrize("side", [0, 1])
def test_each_gradient_alone_and_without_saved_projections(side):
    args = [torch.randn(9, 4).double(), torch.randn(3, 5, 4).double()]
    leaf = args[side].requires_grad_()
    (expected,) = torch.autograd.grad(layer.OP.formula(*args).sum(), leaf)
    torch.testing.assert_close(torch.autograd.grad(layer.OP(*args).sum(), leaf)[0], expected)
    torch.testing.assert_close(torch.func.grad(lambda *x: layer.OP(*x).sum(), side)(*args), expected)
