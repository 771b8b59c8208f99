"""The rules that every op keeps, on every back end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastproto.diagnostics.accuracy import evaluate, is_float
from fastproto.diagnostics.cases import SPECS
from fastproto.ops.core.execute import as_tuple
from fastproto.ops.core.signature import MASKS
from tests.support.accuracy import check, label

every_op = pytest.mark.parametrize("spec", SPECS, ids=label)
every_masked_op = pytest.mark.parametrize("spec", [s for s in SPECS if "!" in "".join(s.args.values())], ids=label)


@pytest.mark.parametrize(("spec", "sizes"), [(s, sizes) for s in SPECS for sizes in s.sizes], ids=label)
def test_sizes(device, spec, sizes):
    check(spec, spec.make(sizes, device=device))


@pytest.mark.kernels
@pytest.mark.parametrize(("spec", "sizes"), [(s, sizes) for s in SPECS for sizes in s.large], ids=label)
@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 1), (torch.float32, 6), (torch.bfloat16, 2)], ids=str)
@pytest.mark.slow_on("torch")  # "torch-shortcuts" takes the same ways at small sizes
def test_large_sizes(fast_device, threads, spec, sizes, dtype, count):
    threads(count)
    check(spec, spec.make(sizes, dtype=dtype, device=fast_device))


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("optional", [True, False])
def test_dtypes(device, spec, dtype, optional):
    check(spec, spec.make(batch=(2,), dtype=dtype, device=device, optional=optional))


@every_op
def test_far_from_the_origin(device, spec):
    check(spec, spec.make(device=device, mean=1000.0))


@every_op
@pytest.mark.parametrize("scale", [1e-4, 3.0])
def test_small_and_large_values(device, spec, scale):
    check(spec, [x * scale if is_float(x) else x for x in spec.make(device=device)])


@every_op
def test_each_argument_broadcasts(device, spec):
    for i in range(len(spec.args)):
        check(spec, spec.make(spec.tiny(), [(2,) if j == i else (2, 1) for j in range(len(spec.args))], device=device))


@pytest.mark.kernels
@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_one_argument_shared_by_a_long_batch(fast_device, threads, spec, dtype):
    threads(3)
    for i in range(len(spec.args)):
        batch = [() if j == i else (900,) for j in range(len(spec.args))]
        check(spec, spec.make(batch=batch, dtype=dtype, device=fast_device))


@every_op
def test_every_size_may_be_zero(device, spec):
    for axis in spec.axes:
        check(spec, spec.make({**spec.tiny(), axis: 0}, batch=(2,), device=device))
    check(spec, spec.make(batch=(0,), device=device))


def restrided(x, layout):
    if x is None or layout == "dense":
        return x
    if layout == "transposed":
        reverse = tuple(reversed(range(x.dim())))
        return x.permute(reverse).contiguous().permute(reverse)
    if layout == "sliced":
        return torch.stack([x, x, x], -1)[..., 1]
    return x.narrow(layout, 0, 1).expand(x.shape)


@pytest.mark.slow_on("cuda-emulated")
@pytest.mark.lengthy
@pytest.mark.slow_on("triton-interpreter")
@every_op
@settings(max_examples=8)
@given(data=st.data())
def test_random_shapes_strides_and_masks(device, spec, data):
    check_random(spec, data, device, largest=6, leading=2)


@pytest.mark.kernels
@every_op
@given(data=st.data())
def test_larger_random_shapes_and_threads(fast_device, threads, spec, data):
    threads(data.draw(st.sampled_from([1, 2, 3, 8])))
    check_random(spec, data, fast_device, largest=40, leading=3)


def check_random(spec, data, device, largest, leading):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    sizes = {axis: data.draw(st.integers(1, largest), label=axis) for axis in spec.axes}
    # A gradient that is one number, and cancels, has no scale to judge its error by.
    sizes |= {axis: size + 3 for axis, size in sizes.items() if axis in "DH"}
    full = data.draw(st.lists(st.integers(1, leading), max_size=2), label="batch")
    batch = [[data.draw(st.sampled_from([n, 1])) for n in full[data.draw(st.integers(0, 2)) :]] for _ in spec.args]
    dtype = data.draw(st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]))
    args = spec.make(sizes, batch, dtype, device, optional=data.draw(st.booleans()))
    layouts = [["dense", "transposed", "sliced", 0, -1] for _ in args]
    if spec.name == "conv_max_pool":  # with equal taps, different windows tie, and rounding picks the winner
        layouts[1].pop()
    if spec.options.get("metric") == "cosine":  # with equal features every cosine is ±1, and its gradient is noise
        layouts[0].pop()
        layouts[1].pop()
    check(spec, [restrided(x, data.draw(st.sampled_from(some))) for x, some in zip(args, layouts, strict=True)])


@every_op
def test_gradient_of_a_sum(device, spec):
    """`sum().backward()` hands over a gradient whose strides are all 0."""
    args = spec.make(device=device)
    results, grads = evaluate(spec.op, args)
    dense, _ = evaluate(spec.op, args, [torch.ones_like(g) for g in grads])
    expanded, _ = evaluate(spec.op, args, [g.new_ones(()).expand(g.shape) for g in grads])
    torch.testing.assert_close(expanded, dense)
    assert len(expanded) == len(results)


@every_op
def test_each_gradient_alone(device, spec):
    args = spec.make(device=device)
    results, grads = evaluate(spec.op, args)
    floats = [i for i, x in enumerate(args) if is_float(x)]
    for i, expected in zip(floats, results[len(grads) :], strict=True):
        alone, _ = evaluate(lambda x, i=i: spec.op(*args[:i], x, *args[i + 1 :]), [args[i]], grads)
        torch.testing.assert_close(alone[-1], expected)


@pytest.mark.slow_on("triton-interpreter")
@every_op
def test_gradcheck_and_gradgradcheck(device, spec):
    args = spec.make(spec.tiny(), dtype=torch.float64, device=device)
    args = [x.requires_grad_() if is_float(x) else x.index_fill(-1, x.new_zeros(1).long(), True) for x in args]

    def finite(*args):
        return tuple(y.nan_to_num(neginf=0) for y in as_tuple(spec.op(*args)))

    assert torch.autograd.gradcheck(finite, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(finite, args, fast_mode=True)


@every_masked_op
def test_every_mask_dtype(device, spec):
    args = spec.make(device=device)
    expected = spec.op(*args)
    for dtype in MASKS:
        top_byte = 1 << (8 * dtype.itemsize - 2)  # non-zero only in its last byte, and not 1
        masked = [x if is_float(x) else (x.long() * top_byte).to(dtype) for x in args]
        torch.testing.assert_close(spec.op(*masked), expected, rtol=0, atol=0)


@every_op
def test_a_kept_nan_comes_out(device, spec):
    for i, dims in enumerate(spec.args.values()):
        if dims[0] not in "!#":
            args = [x if is_float(x) else torch.ones_like(x) for x in spec.make(device=device)]
            args[i].view(-1)[args[i].numel() // 2] = torch.nan
            torch.testing.assert_close(spec.op(*args), spec.formula(*args), equal_nan=True, rtol=1e-4, atol=1e-4)


@every_op
def test_same_bits_twice_and_inputs_untouched(fast_device, threads, spec):
    threads(4)
    args = [x.requires_grad_() if is_float(x) else x for x in spec.make(spec.large[0], device=fast_device)]
    before, leaves = [x.clone() for x in args], [x for x in args if is_float(x)]
    results, grads = evaluate(spec.op, args)
    out = spec.op(*args)
    for _ in range(2):
        again = torch.autograd.grad(out, leaves, grads, retain_graph=True)
        torch.testing.assert_close(list(again), results[len(grads) :], rtol=0, atol=0)
    torch.testing.assert_close(args, before, rtol=0, atol=0)
