import pytest
import torch

from fastproto import instance_scores


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tanh_and_its_slope_over_the_whole_range(fast_device, dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 2000), torch.linspace(0, 22, 20_000)]).to(fast_device, dtype)
    x = torch.cat([sizes, -sizes])[:, None].requires_grad_()
    out = instance_scores(x, x.new_ones(1, 1, 1)).flatten()
    out.sum().backward()
    eps, exact = torch.finfo(dtype).eps, x.detach().double().flatten()
    torch.testing.assert_close(out.double(), exact.tanh(), rtol=4 * eps, atol=0)
    torch.testing.assert_close(x.grad.double().flatten(), exact.cosh() ** -2, rtol=0, atol=4 * eps)


def test_infinite_products_saturate(device):
    query = torch.tensor([[torch.inf], [-torch.inf], [0.0]], device=device)
    assert instance_scores(query, query.new_ones(1, 1, 1)).flatten().tolist() == pytest.approx([1, -1, 0], abs=3e-7)
