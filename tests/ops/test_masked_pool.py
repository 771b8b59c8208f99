import math

import pytest
import torch

from fastproto import masked_avg_pool, masked_max_avg_pool, masked_max_pool

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("op", "values", "mask", "result", "gradient"),
    [
        (masked_max_pool, [0.1, 0.2, 0.7], [1, 1, 0], 0.2, [0, 1, 0]),
        (masked_max_pool, [-3, -1, 0], [1, 1, 0], -1, [0, 1, 0]),
        (masked_max_pool, [5, 2, 5, 5], [0, 1, 1, 1], 5, [0, 0, 1, 0]),
        (masked_max_pool, [0] * 3 + [1] * 40, [1] * 43, 1, [0] * 3 + [1] + [0] * 39),
        (masked_max_pool, [7, -INF, -INF], [0, 1, 1], -INF, [0, 1, 0]),
        (masked_max_pool, [1, NAN, INF], [1, 0, 0], 1, [1, 0, 0]),
        (masked_max_pool, [1, NAN, 3, NAN], [1, 1, 1, 1], NAN, [0, 1, 0, 0]),
        (masked_max_pool, [NAN, 4], [0, 0], 0, [0, 0]),
        (masked_avg_pool, [1, 2, 3, 9], [1, 2, 3, 0], 2, [1 / 3, 1 / 3, 1 / 3, 0]),
        (masked_avg_pool, [9, 9, 1, 3], [0, 0, 1, 1], 2, [0, 0, 0.5, 0.5]),
        (masked_avg_pool, [1, 3, NAN], [1, 1, 0], 2, [0.5, 0.5, 0]),
        (masked_avg_pool, [1, 3, -INF], [1, 1, 0], 2, [0.5, 0.5, 0]),
        (masked_avg_pool, [NAN, 4], [0, 0], 0, [0, 0]),
    ],
)
def test_known_values(device, op, values, mask, result, gradient):
    x = torch.tensor(values, dtype=torch.float32, device=device)[:, None].repeat(1, 21).requires_grad_()
    out = op(x, torch.tensor(mask, device=device))
    out.sum().backward()
    assert out.tolist() == pytest.approx([result] * 21, nan_ok=True)
    assert x.grad.T.tolist() == [pytest.approx(gradient)] * 21


def test_an_empty_row_leaves_the_others_alone(device):
    x = torch.tensor([[[1.0], [3.0]], [[NAN], [5.0]], [[-2.0], [-4.0]]], device=device, requires_grad=True)
    out = masked_max_avg_pool(x, torch.tensor([[1, 1], [0, 0], [1, 1]], device=device))
    out.backward(torch.tensor([[1, 1], [NAN, INF], [1, 1]], device=device))
    assert out.tolist() == [[3, 2], [0, 0], [-2, -3]]
    assert x.grad.squeeze(-1).tolist() == [[0.5, 1.5], [0, 0], [1.5, 0.5]]


def test_a_half_precision_mean_does_not_overflow(device):
    assert masked_avg_pool(torch.full((512, 3), 200, dtype=torch.float16, device=device)).tolist() == [200] * 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_number_is_read_and_rounded_like_pytorch(fast_device, dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=fast_device).view(dtype)
    for x in (numbers[None], numbers[:, None, None]):
        torch.testing.assert_close(masked_max_pool(x).flatten(), numbers, rtol=0, atol=0, equal_nan=True)
    for step in (1, 3, 1000):
        pairs = torch.stack([numbers, numbers.roll(step)])
        expected = (pairs.float().sum(0) / 2).to(dtype)
        for x in (pairs, pairs.T[..., None]):
            torch.testing.assert_close(masked_avg_pool(x).flatten(), expected, rtol=0, atol=0, equal_nan=True)


def test_past_two_to_the_31_elements(fast_device):
    """The pages that are never written cost no memory."""
    x = torch.empty(8193, 512, 512, dtype=torch.float16, device=fast_device)
    mask = torch.zeros(8193, 512, dtype=torch.bool, device=fast_device)
    x[-1], mask[-1] = torch.randn(512, 512), True
    out = masked_max_pool(x, mask)
    assert torch.equal(out[-1], x[-1].amax(0))
    assert not out[:-1].any()
