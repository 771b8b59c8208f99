"""The heads for feature maps, against their formulas written out for one query and one class."""

import math

import pytest
import torch
from torch.nn import functional

import fastproto
from fastproto.models import HEADS, DeepEMDHead, DN4Head, FRNHead
from fastproto.models.heads import maps

every_head = pytest.mark.parametrize("name", ["dn4", "frn", "deep-emd"])
MASK = torch.tensor([[1, 1, 1], [0, 1, 0], [0, 0, 0], [1, 0, 1]]).bool()


def made(name):
    return (DeepEMDHead(epochs=2, lr=1.0) if name == "deep-emd" else HEADS[name]()).double()


def episode(*leading, K=3, T=4, D=16):
    return torch.randn(*leading, 4, K, T, D).double(), torch.randn(*leading, 5, T, D).double()


def cosines(a, b):
    return functional.cosine_similarity(a[:, None], b[None], dim=-1)


def dn4(head, shots, query):
    return cosines(query, shots.flatten(0, 1)).topk(head.k).values.sum()


def frn(head, shots, query):
    S = shots.flatten(0, 1)
    ridge = len(S) / S.shape[1] * head.alpha.exp() + 1e-6
    weights = torch.linalg.solve(S @ S.T + ridge * torch.eye(len(S)).double(), S @ query.T).T
    return -head.scale * (head.beta.exp() * weights @ S - query).square().sum(1).mean()


def deep_emd(head, shots, query, emd=fastproto.reference.emd):
    own = shots.mean(0)
    masses = [(a @ b.mean(0)).relu() + 0.00101 for a, b in [(query, own), (own, query)]]
    similarity = cosines(*(x - x.mean(1, keepdim=True) for x in (query, own)))
    return head.temperature * (1 - emd(1 - similarity, *masses))


def assert_as_formula(head, formula, support, query):
    leaves = [support.requires_grad_(), query.requires_grad_(), *head.parameters()]
    present = MASK.any(1)
    logits = head(torch.where(MASK[..., None, None], support, math.nan), query, MASK)
    assert (logits[:, ~present] == -math.inf).all()
    classes = [shots[kept] for shots, kept in zip(support, MASK, strict=True) if kept.any()]
    expected = torch.stack([torch.stack([formula(head, shots, q) for shots in classes]) for q in query])
    torch.testing.assert_close(logits[:, present], expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (logits[:, present], expected)))


def test_dn4():
    assert_as_formula(DN4Head(), dn4, *episode())


@pytest.mark.parametrize("D", [5, 12, 40])
@pytest.mark.parametrize("beta", [0, -6, 0.5, math.log(2), 1.5])
def test_frn(D, beta):
    head = FRNHead().double()
    head.load_state_dict({"scale": torch.tensor(2.5), "alpha": torch.tensor(-0.7), "beta": torch.tensor(beta)})
    assert_as_formula(head, frn, *episode(D=D))


def test_frn_without_its_kernel():
    with fastproto.use_backend("torch"):
        assert_as_formula(FRNHead().double(), frn, *episode())


def test_frn_in_float32_on_large_features_with_repeated_positions():
    support, query = (1e3 * x.abs() for x in episode(D=40))
    support[:, 1] = support[:, 0]
    exact = FRNHead().double()(support, query)
    torch.testing.assert_close(FRNHead()(support.float(), query.float()), exact.float(), rtol=1e-4, atol=0)


def test_deep_emd_of_the_mean_map():
    assert_as_formula(DeepEMDHead(epochs=0), deep_emd, *episode())


def test_deep_emd_fits_its_maps_to_several_shots():
    head = DeepEMDHead(epochs=3, lr=2.0)
    support, query = episode(K=2)

    def logits(fitted, queries, emd):
        return torch.stack([torch.stack([deep_emd(head, own[None], q, emd) for own in fitted]) for q in queries])

    def with_fixed_masses(cost, *masses):
        return fastproto.emd(cost, *(x.detach() for x in masses))

    fitted = support.mean(1).requires_grad_()
    optimizer = torch.optim.SGD([fitted], head.lr, momentum=0.9, dampening=0.9)
    shots, order = support.transpose(0, 1).flatten(0, 1), torch.Generator().manual_seed(0)
    for some in (some for _ in range(3) for some in torch.randperm(8, generator=order).split(4)):
        optimizer.zero_grad()
        functional.cross_entropy(logits(fitted, shots[some], with_fixed_masses), some % 4).backward()
        optimizer.step()
    state = torch.get_rng_state()
    with torch.inference_mode():
        actual = head(support.clone(), query.clone())
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(actual, logits(fitted, query, fastproto.emd))
    assert not torch.allclose(actual, DeepEMDHead(epochs=0)(support, query), atol=1e-3)


@every_head
@pytest.mark.parametrize("K", [1, 2])
def test_padding_and_absent_classes_change_nothing(name, K):
    head, (support, query) = made(name), episode(K=K)
    padded = functional.pad(support, (0, 0, 0, 0, 0, 2, 1, 0), value=math.nan)
    logits = head(padded, query, ~padded[..., 0, 0].isnan())
    torch.testing.assert_close(logits, functional.pad(head(support, query), (1, 0), value=-math.inf))


@every_head
def test_episodes_and_queries_are_independent(name, monkeypatch):
    head, (support, query) = made(name), episode(2)
    assert (head.takes_maps, head.transductive) == (True, False)
    mask = torch.stack([MASK, MASK.flip(0)])
    apart = torch.stack([head(*one) for one in zip(support, query, mask, strict=True)])
    torch.testing.assert_close(head(support[0], query, MASK)[0], apart[0])
    torch.testing.assert_close(head(support[0], query[0], mask)[0], apart[0])
    monkeypatch.setattr(maps, "_NUMBERS_AT_ONCE", 1)
    classes = head.prepare(support, mask)
    torch.testing.assert_close(classes(query), apart)
    torch.testing.assert_close(classes.topk(query, 2), tuple(apart.topk(2)))
    assert classes.attention(query).shape == (2, 5, 4, 3)


@pytest.mark.kernels
@every_head
def test_compiled(name):
    head, (support, query) = made(name), episode(K=2)
    torch.compiler.reset()
    compiled = torch.compile(head, backend="eager", fullgraph=name != "deep-emd")
    torch.testing.assert_close(compiled(support, query.requires_grad_()), head(support, query))


@every_head
def test_empty_sizes_and_queries_of_another_length(name):
    head, (support, query) = made(name), episode()
    assert head(support, query[:0]).shape == (0, 4)
    assert head(support[:0], query).shape == (5, 0)
    assert (head(support[:, :0], query) == -math.inf).all()
    assert head(support, query[:, :3]).isfinite().all()


@every_head
def test_half_precision_is_computed_in_float32(name):
    head, (support, query) = made(name).float(), (x.bfloat16() for x in episode(K=1))
    with torch.autocast("cpu", torch.bfloat16):
        logits = head(support, query)
    torch.testing.assert_close(logits, head(support.float(), query.float()), rtol=1e-4, atol=1e-4)


@every_head
def test_zero_maps_have_finite_gradients_and_nan_comes_out(name):
    head, (support, query) = made(name).float(), (x.float() for x in episode(K=1))
    support[0] = query[0] = 0
    gradients = torch.autograd.grad(head(support.requires_grad_(), query.requires_grad_()).sum(), [support, query])
    assert all(x.isfinite().all() for x in gradients)
    query.data[1, 0, 0] = support.data[2, 0, -1, -1] = math.nan
    assert torch.equal(head(support, query).isnan(), (torch.arange(5) == 1)[:, None] | (torch.arange(4) == 2))


@every_head
def test_wrong_shapes_are_named(name):
    head, (support, query) = made(name), episode()
    with pytest.raises(ValueError, match=r"support must have shape \(\.\.\., N, K, T, D\)"):
        head(support[..., 0, :], query)
    with pytest.raises(ValueError, match=r"query must have shape .* with D = 16"):
        head(support, query[..., 1:])
    with pytest.raises(ValueError, match="support_mask must have shape"):
        head(support, query, MASK[:, 1:])
    with pytest.raises(ValueError, match="a map needs a position"):
        head(support[:, :, :0], query)


@pytest.mark.parametrize(
    ("head", "name", "value"),
    [(DN4Head, "k", 0), (DeepEMDHead, "epochs", -1), (DeepEMDHead, "lr", 0), (DeepEMDHead, "temperature", math.nan)],
)
def test_wrong_settings_are_named(head, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        head(**{name: value})


def test_frn_keeps_its_digits_far_from_the_origin():
    support, query = 1000 + torch.randn(3, 1, 4, 64), 1000 + torch.randn(5, 4, 64)
    torch.testing.assert_close(FRNHead()(support, query), FRNHead().double()(support.double(), query.double()).float())


def test_a_position_of_zeros_gets_no_huge_gradient_from_deep_emd():
    query = torch.randn(5, 4, 8).relu().index_fill(1, torch.tensor([0]), 0).requires_grad_()
    (gradient,) = torch.autograd.grad(DeepEMDHead()(torch.rand(3, 1, 4, 8), query).sum(), query)
    assert 0 < gradient.abs().max() < 100
