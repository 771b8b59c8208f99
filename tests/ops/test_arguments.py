"""A wrong argument gets an error that names it."""

import inspect

import pytest
import torch

import fastproto
from fastproto.diagnostics.cases import SPECS
from tests.support.accuracy import label

every_argument = pytest.mark.parametrize(("spec", "name"), [(s, name) for s in SPECS for name in s.args], ids=label)


def call_with(spec, name, change, **options):
    args = dict(zip(spec.args, spec.make(**options), strict=True))
    return spec.op(**{**args, name: change(args[name])})


@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_the_formula_has_the_same_signature(spec):
    assert inspect.signature(getattr(fastproto, spec.name)) == inspect.signature(
        getattr(fastproto.reference, spec.name)
    )


@every_argument
@pytest.mark.parametrize("change", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.to_sparse])
def test_not_a_dense_tensor(spec, name, change):
    with pytest.raises(TypeError, match=f"{name} must be a (dense )?tensor"):
        call_with(spec, name, change)


@every_argument
def test_none(spec, name):
    if spec.args[name][0] in "?!":
        assert call_with(spec, name, lambda _: None) is not None
    elif (spec.name, name) == ("class_scores", "labels"):
        with pytest.raises(ValueError, match=r"support must have shape \(\.\.\., N, K, D\)"):
            call_with(spec, name, lambda _: None)
    else:
        with pytest.raises(TypeError, match=f"{name} must be a tensor"):
            call_with(spec, name, lambda _: None)


@every_argument
def test_wrong_dtype(spec, name):
    if spec.args[name][0] == "!":
        with pytest.raises(TypeError, match=f"{name} must be bool or integer.*`{name} == 0` for an additive"):
            call_with(spec, name, torch.Tensor.float)
    elif spec.args[name][0] == "#":
        for change in (torch.Tensor.float, torch.Tensor.bool):
            with pytest.raises(TypeError, match=f"{name} must be integer, got"):
                call_with(spec, name, change)
    else:
        with pytest.raises(TypeError, match=f"{name} must be float32, float64, bfloat16 or float16, got torch.int64"):
            call_with(spec, name, torch.Tensor.long)


@every_argument
def test_too_few_dimensions(spec, name):
    with pytest.raises(ValueError, match=rf"{name} must have shape \((\.\.\., |H|D)"):
        call_with(spec, name, lambda x: x[0])


@pytest.mark.parametrize(("spec", "name"), [(s, name) for s in SPECS for name in list(s.args)[1:]], ids=label)
def test_disagreeing_with_an_earlier_argument(spec, name):
    with pytest.raises(ValueError, match=rf"{name} must have shape .* with \w+ = \d+ as in"):
        call_with(spec, name, lambda x: x[:, 1:] if spec.args[name] in ("DEV", "DEU") else x[..., 1:])
    if name in spec.layer:
        with pytest.raises(ValueError, match=rf"{name} must have shape \([HD]"):
            call_with(spec, name, lambda x: x[None])
    else:
        with pytest.raises(ValueError, match=rf"{name} must .* broadcast with \(3,\)"):
            call_with(spec, name, lambda x: x[1:], batch=(3,))
    with pytest.raises(ValueError, match=f"{name} must be on cpu"):
        call_with(spec, name, lambda x: x.to("meta"))
    if spec.args[name][0] not in "!#":
        with pytest.raises(TypeError, match=f"{name} must be torch.float32"):
            call_with(spec, name, torch.Tensor.double)
