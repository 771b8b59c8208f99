import pytest
import torch
from torch.nn import functional

from fastproto import conv_max_pool, reference
from fastproto.diagnostics.accuracy import evaluate


def test_known_values(device):
    """The windows are (0, 1, 2), (1, 2, 0) and (0, 4, 0): the masked token reads as 0, and cannot win."""
    x = torch.tensor([[1.0], [2], [torch.nan], [4]], device=device)
    weight = torch.tensor([[[1.0, 0, 3]], [[5, 1, 0]], [[0, -1, 0]]], device=device)
    args = x, weight, torch.tensor([0.5, 0, 0.5], device=device), torch.tensor([1, 1, 0, 1], device=device)
    results, _ = evaluate(conv_max_pool, args, [torch.ones(3, device=device)])
    assert [y.flatten().tolist() for y in results] == [
        [6.5, 7, 0],
        [5, 4, 0, 0],
        [0, 1, 2, 1, 2, 0, 0, 0, 0],
        [1, 1, 0],
    ]


@pytest.mark.parametrize("window", [1, 2, 3, 4, 5])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_formula_is_conv1d(window):
    x, weight, bias = torch.randn(4, 9, 6), torch.randn(7, 6, window), torch.randn(7)
    expected = functional.conv1d(x.mT, weight, bias, padding="same").relu().amax(-1)
    torch.testing.assert_close(reference.conv_max_pool(x, weight, bias), expected)


@pytest.mark.parametrize(("window", "segments"), [(8, 1), (15, 2), (3, 5)])
def test_wide_windows_and_many_segments(device, window, segments):
    x, weight = torch.randn(2, 20, 6, device=device), torch.randn(7, 6, window, device=device)
    args = x, weight, None, None, torch.rand(2, segments, 20, device=device) < 0.5
    actual, grads = evaluate(conv_max_pool, args)
    torch.testing.assert_close(actual, evaluate(reference.conv_max_pool, args, grads)[0])


def test_a_tie_goes_to_the_first_token(device):
    x = torch.tensor([0.0, 3] * 60, device=device).unsqueeze(1)
    (_, grad, _), _ = evaluate(conv_max_pool, [x, x.new_ones(1, 1, 1)], [x.new_ones(1)])
    assert grad.flatten().tolist() == [0, 1] + [0] * 118


def test_a_sentence_with_no_token_is_zero_whatever_the_bias(device):
    x, weight, bias = (torch.ones(shape, device=device) for shape in [(2, 4, 3), (5, 3, 3), (5,)])
    mask = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 0]], device=device)
    (out, _, _, grad_bias), _ = evaluate(conv_max_pool, [x, weight, bias, mask], [x.new_ones(2, 5)])
    assert out.tolist() == [[0] * 5, [4] * 5]
    assert grad_bias.tolist() == [1] * 5


def test_an_empty_window_is_refused():
    with pytest.raises(ValueError, match=r"conv_max_pool: weight .* at least 1, got W = 0"):
        conv_max_pool(torch.ones(4, 3), torch.ones(5, 3, 0))


def test_segments_share_one_convolution(device):
    """The states are 3, 6, 9 and 7. A window reads across a segment's end; segments may overlap, or be empty."""
    x = torch.tensor([[1.0], [2], [3], [4]], device=device)
    segments = torch.tensor([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]], device=device)
    (out, grad, _), _ = evaluate(conv_max_pool, [x, x.new_ones(1, 1, 3), None, None, segments], [x.new_ones(4, 1)])
    assert out.flatten().tolist() == [6, 6, 0, 7]
    assert grad.flatten().tolist() == [2, 2, 3, 1]
    assert conv_max_pool(x, x.new_ones(5, 1, 3), pool_mask=segments[:0]).shape == (0, 5)


@pytest.mark.parametrize("window", [4, 5])
def test_a_winner_at_every_place_of_a_long_sentence(fast_device, window):
    """Filter d looks for token 1020 + d, so windows straddle the place where a kernel cuts the sentence."""
    x = torch.rand(2100, 8, device=fast_device)
    x[1020:1028] += 100 * torch.eye(8, device=fast_device)
    weight = 0.1 * torch.rand(8, 8, window, device=fast_device)
    weight[:, :, 2] += torch.eye(8, device=fast_device)
    actual, grads = evaluate(conv_max_pool, [x, weight])
    torch.testing.assert_close(actual, evaluate(reference.conv_max_pool, [x, weight], grads)[0])
