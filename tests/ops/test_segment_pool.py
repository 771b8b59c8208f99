import functools
from dataclasses import replace

import pytest
import torch

from fastproto import group_by_class, masked_avg_pool, segment_pool
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import BY_TITLE
from tests.support.accuracy import check


@pytest.mark.parametrize(
    ("reduce", "pooled", "gradient"),
    [
        ("mean", [-2, 0, 4], [0.25, 1, 0, 0.25, 0.25, 0.25]),
        ("sum", [-2, 0, 16], [1, 1, 0, 1, 1, 1]),
        ("max", [-2, 0, 6], [0, 1, 0, 1, 0, 0]),
    ],
)
def test_known_values(device, reduce, pooled, gradient):
    """Class 1 has no row, the NaN is dropped, and the first of two equal maxima gets the gradient."""
    x = torch.tensor([1, -2, torch.nan, 6, 6, 3], device=device).unsqueeze(1)
    labels = torch.tensor([2, 0, -100, 2, 2, 2], device=device)
    results, _ = evaluate(functools.partial(segment_pool, classes=3, reduce=reduce), [x, labels], [x.new_ones(3, 1)])
    assert [y.flatten().tolist() for y in results] == [pooled, gradient]


@pytest.mark.parametrize("count", [1, 5])
def test_many_classes_equal_the_padded_form(fast_device, threads, count):
    threads(count)
    x, labels = torch.randn(30_000, 20, device=fast_device), torch.randperm(30_000, device=fast_device) % 3000
    torch.testing.assert_close(segment_pool(x, labels, 3000), masked_avg_pool(*group_by_class(x, labels)[:2]))


def test_a_long_sum_does_not_drift(fast_device):
    x = torch.full((1_000_000, 1), 0.1, device=fast_device)
    assert segment_pool(x, x[:, 0].long(), 1).item() == pytest.approx(0.1, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_narrow_labels(dtype):
    assert segment_pool(torch.ones(1, 1), torch.tensor([200], dtype=dtype), 201)[200].item() == 1


def test_no_classes():
    assert segment_pool(torch.ones(2, 3), torch.tensor([-1, -1]), 0).shape == (0, 3)


@pytest.mark.parametrize(
    ("classes", "reduce", "message"),
    [
        (2, "mean", "labels must be below classes, which is 2; got 2"),
        (-1, "mean", "classes must be at least 0"),
        (3, "min", "reduce must be one of mean, sum, max; got 'min'"),
    ],
)
def test_wrong_arguments(classes, reduce, message):
    with pytest.raises(ValueError, match=f"segment_pool: {message}"):
        segment_pool(torch.ones(2, 3), torch.tensor([0, 2]), classes, reduce)


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("classes", [3, 1000], ids=["unsorted", "sorted"])
def test_few_and_many_classes_on_several_threads(fast_device, threads, reduce, classes):
    threads(3)
    spec = replace(BY_TITLE["segment_pool:mean"], options={"classes": classes, "reduce": reduce})
    check(spec, spec.make({"T": 1500, "D": 70}, device=fast_device, mean=1000.0))


@pytest.mark.parametrize("leading", [(), (2,)])
def test_only_the_labels_of_a_strided_view_are_checked(leading):
    labels = torch.tensor([0, 9, 1, 9, -5, 7]).expand(*leading, -1)
    assert segment_pool(torch.ones(3, 1), labels[..., ::2], 2).eq(1).all()
    with pytest.raises(ValueError, match="labels must be below classes, which is 8; got 9"):
        segment_pool(torch.ones(3, 1), labels[..., 1::2], 8)


def test_training_after_a_call_in_inference_mode():
    x, labels = torch.ones(2, 1, requires_grad=True), torch.tensor([0, 0])
    with torch.inference_mode():
        segment_pool(x, labels, 77)
    segment_pool(x, labels, 77).sum().backward()
    assert x.grad.tolist() == [[0.5], [0.5]]
