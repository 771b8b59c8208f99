import numpy as np
import pytest
import torch

from fastproto import group_by_class, masked_avg_pool


@pytest.mark.parametrize("wrap", [list, np.array])
def test_unequal_classes(wrap):
    support, mask, classes = group_by_class(torch.tensor([[10.0], [0.0], [2.0]]), wrap(["b", "a", "a"]))
    assert (support.tolist(), mask.tolist(), classes) == ([[[0], [2]], [[10], [0]]], [[1, 1], [1, 0]], ["a", "b"])
    assert masked_avg_pool(support, mask).tolist() == [[1], [10]]


def test_tensor_labels_and_gradient():
    x, labels = torch.randn(5, 3, dtype=torch.float64, requires_grad=True), torch.tensor([70, -1, 70, 3, 70])
    support, _, classes = group_by_class(x, labels)
    assert classes.tolist() == [-1, 3, 70]
    assert torch.equal(support[2], x[[0, 2, 4]])
    assert torch.autograd.gradcheck(lambda x: group_by_class(x, labels)[0], [x])


def test_no_rows():
    support, mask, classes = group_by_class(torch.zeros(0, 3), [])
    assert (support.shape, mask.shape, classes) == ((0, 0, 3), (0, 0), [])


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (torch.zeros(2), [0, 1], "x must have shape"),
        ([[0.0]], [0], "x must be a tensor"),
        (torch.zeros(2, 3), [0], "labels must have shape"),
        (torch.zeros(2, 3), torch.zeros(2, 1), "labels must have shape"),
        (torch.zeros(2, 3), ["a", 1], "labels must be single values"),
        (torch.zeros(2, 3), [1.0, float("nan")], "labels must not hold NaN"),
    ],
)
def test_bad_arguments(x, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        group_by_class(x, labels)
