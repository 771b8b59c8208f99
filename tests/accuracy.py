"""The one measure of accuracy: the error against float64, relative to the plain formula's own."""

import torch

from fastproto.ops.execute import as_tuple


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def evaluate(function, args, grads=None):
    """The outputs, then the gradient of every floating argument; and the output gradients that were used."""
    args = [x.detach().requires_grad_() if is_float(x) else x for x in args]
    outputs = as_tuple(function(*args))
    grads = grads or [torch.randn_like(y) for y in outputs]
    leaves = [x for x in args if is_float(x)]
    gradients = torch.autograd.grad(outputs, leaves, [g.to(y.dtype) for g, y in zip(grads, outputs, strict=True)])
    return [*(y.detach() for y in outputs), *gradients], grads


def assert_accurate(actual, plain, exact, what):
    assert (actual.shape, actual.dtype, actual.device) == (plain.shape, plain.dtype, plain.device), what
    finite = exact.isfinite()
    torch.testing.assert_close(actual[~finite].double(), exact[~finite], equal_nan=True, msg=f"{what}: inf or NaN")
    if finite.any():
        error, plain_error = ((x.double() - exact)[finite].abs().max().item() for x in (actual, plain))
        assert error <= 4 * plain_error + 16 * torch.finfo(actual.dtype).eps * exact[finite].abs().max().item(), what


def check(spec, args, op=None):
    """Values and gradients of the op, or of a stand-in for it, against its formula."""
    actual, grads = evaluate(op or spec.op, args)
    plain, _ = evaluate(spec.formula, args, grads)
    exact, _ = evaluate(spec.formula, [x.double() if is_float(x) else x for x in args], grads)
    names = ["output"] * len(grads) + [f"gradient of {n}" for n, x in zip(spec.args, args, strict=False) if is_float(x)]
    for results in zip(actual, plain, exact, names, strict=True):
        assert_accurate(*results)
