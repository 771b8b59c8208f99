"""The heads from the few-shot literature that need no training: against their formulas, and on awkward episodes."""

import pytest
import torch

from fastproto import use_backend
from fastproto.models import (
    HEADS,
    BDCSPNHead,
    CosineHead,
    LaplacianShotHead,
    LogisticHead,
    MahalanobisHead,
    PTMAPHead,
    TIMHead,
)
from tests.support.head_formulas import logits_by_loops

INDUCTIVE = ["cosine", "logistic", "mahalanobis"]
TRANSDUCTIVE = ["bd-cspn", "laplacian-shot", "pt-map", "tim"]
RAW = {"normalize": False, "centre": False}
VARIANTS = {
    "cosine": CosineHead(),
    "cosine-raw": CosineHead(normalize=False, scale=1),
    "logistic": LogisticHead(),
    "logistic-raw": LogisticHead(ridge=1, balanced=False, normalize=False),
    "mahalanobis": MahalanobisHead(),
    "mahalanobis-raw": MahalanobisHead(ridge=1, normalize=False),
    "bd-cspn": BDCSPNHead(),
    "bd-cspn-raw": BDCSPNHead(scale=1, sharpness=7, shift=True, **RAW),
    "laplacian-shot": LaplacianShotHead(steps=4),
    "laplacian-shot-raw": LaplacianShotHead(steps=3, neighbours=2, scale=1, shift=True, **RAW),
    "laplacian-shot-all": LaplacianShotHead(steps=1, neighbours=100, normalize=False, centre=True),
    "pt-map": PTMAPHead(steps=3, scale=5),
    "pt-map-raw": PTMAPHead(steps=2, scale=0.1, sinkhorn_steps=40, **RAW),
    "tim": TIMHead(steps=6, rate=0.02),
    "tim-raw": TIMHead(steps=4, rate=0.05, alpha=1, conditional_weight=0.1, **RAW),
    "alpha-tim": TIMHead(steps=4, rate=0.02, alpha=5, centre=True),
}
MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 2, 1]])


@pytest.fixture(params=["cpp", "torch"])
def backend(request):
    with use_backend(request.param):
        yield request.param


@pytest.fixture(params=INDUCTIVE + TRANSDUCTIVE)
def head(request):
    return HEADS[request.param]()


def episode(*leading, queries=7, features=6, dtype=torch.float64):
    return torch.randn(*leading, 4, 4, features, dtype=dtype), torch.randn(*leading, queries, features, dtype=dtype)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("mask", "queries", "features"),
    [(None, 19, 35), (MASK, 7, 3), (MASK, 3, 18), (None, 1, 6)],
    ids=["full", "few features", "uneven", "one query"],
)
@pytest.mark.parametrize("name", VARIANTS)
def test_against_the_loops(name, mask, queries, features):
    support, query = episode(queries=queries, features=features)
    if mask is not None:
        support[mask == 0] = torch.nan
    expected = logits_by_loops(VARIANTS[name], support, query, mask)
    for backend in ("cpp", "torch"):
        with use_backend(backend):
            assert_close(VARIANTS[name](support, query, mask), expected)
            assert_close(VARIANTS[name](support.float(), query.float(), mask), expected, 2e-3)


@pytest.mark.parametrize("name", [name for name in VARIANTS if "tim" not in name])
def test_the_gradient_is_the_slope(name):
    support, query = episode()
    support[MASK == 0] = torch.nan
    weights = torch.randn(7, 3)

    def loss(support, query):
        return (VARIANTS[name](support, query, MASK)[:, MASK.any(-1)] * weights).sum()

    gradients = torch.autograd.grad(loss(support.requires_grad_(), query.requires_grad_()), (support, query))
    assert not gradients[0][MASK == 0].any()
    a, b = (1e-4 * x for x in episode())
    slope = (loss(support + a, query + b) - loss(support - a, query - b)) / 2e-4
    assert_close(((gradients[0] * a).sum() + (gradients[1] * b).sum()) / 1e-4, slope, 2e-3)


def test_tims_gradient_is_the_cosines_where_the_prototypes_stay():
    leaves = [x.requires_grad_() for x in episode()]
    heads = TIMHead(rate=1e-12, steps=2, scale=3, centre=False), CosineHead(scale=3)
    ours, cosines = (torch.autograd.grad(head(*leaves).log_softmax(-1)[:, 0].sum(), leaves) for head in heads)
    torch.testing.assert_close(ours, cosines)


def test_leading_dimensions_broadcast_and_no_episode_depends_on_its_batch(head, backend):
    (support, _), (_, query) = episode(2, 1), episode(3)
    masks = torch.stack([MASK, MASK.flip(0), torch.ones_like(MASK)])
    support[1], query[2] = support[1].abs(), query[2].abs()  # only one episode is never negative
    logits = head(support, query, masks)
    assert logits.shape == (2, 3, 7, 4)
    for i, j in [(0, 0), (1, 1), (1, 2)]:
        assert_close(logits[i, j], head(support[i, 0], query[j], masks[j]), 1e-7)


def test_the_power_applies_only_to_features_that_are_never_negative(backend):
    support, query = (x.abs() for x in episode())
    support[MASK == 0] = -1
    head, no_power = PTMAPHead(steps=2, scale=5), PTMAPHead(steps=2, scale=5, power=1)
    assert_close(head(support, query, MASK), logits_by_loops(head, support, query, MASK))
    assert not head(support, query, MASK).allclose(no_power(support, query, MASK), atol=0.01)
    query[3, 2] = -0.01
    assert_close(head(support, query, MASK), no_power(support, query, MASK))


def test_pt_map_shares_the_queries_evenly(backend):
    support, query = episode(queries=12)
    plan = PTMAPHead(sinkhorn_steps=1000, steps=2, scale=3)(support, query, MASK).softmax(-1)
    assert_close(plan.sum(0), torch.tensor([4, 4, 0, 4]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_computed_in_float32(head, backend, dtype):
    support, query = episode(2, dtype=dtype)
    expected = head(support.float(), query.float(), MASK)
    torch.testing.assert_close(head(support, query, MASK), expected)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(head(support.float(), query, MASK), expected)


def test_no_shots_no_classes_and_no_queries(head, backend):
    support, query = episode(2)
    assert head(support, query[:, :0], MASK).shape == (2, 0, 4)
    assert head(support[:, :0], query).shape == (2, 7, 0)
    assert head(support[:0], query[:0]).shape == (0, 7, 4)
    for logits in head(support[:, :, :0], query), head(support, query, torch.zeros_like(MASK)):
        assert logits.shape == (2, 7, 4)
        assert logits.isneginf().all()
    assert head(support[:, :1, :1], query).isfinite().all()


def test_zero_vectors_and_repeated_rows(head, backend):
    support, query = episode(3, dtype=torch.float32)
    support[0, 0], query[0, 0] = 0, 0
    support[1, :2], query[1, :5] = query[1, 0].clone(), query[1, 0].clone()
    support[2], query[2] = 0, 0
    assert head(support, query).isfinite().all()
    leaves = support.requires_grad_(), query.requires_grad_()
    gradients = torch.autograd.grad(head(*leaves).log_softmax(-1)[..., 0].sum(), leaves)
    assert all(x.abs().max() < 1e5 for x in gradients)


def test_a_nan_that_is_kept_comes_out_in_its_own_episode(head, backend):
    support, query = episode(3)
    support[0, 0, 0, 0], query[1, 2, 0] = torch.nan, torch.nan
    logits = head(support, query)
    assert logits[0, :, 0].isnan().all()
    assert logits[1, 2].isnan().all()
    assert logits[2].isfinite().all()


@pytest.mark.parametrize("queries", [1, 2, 20])
@pytest.mark.parametrize(("length", "offset"), [(1e-4, 0), (1e4, 0), (1, 5)])
def test_clear_classes_are_found_at_any_length_and_with_few_queries(head, queries, length, offset):
    centres, labels = torch.randn(5, 64), torch.arange(queries).flip(0) % 5
    support, query = centres[:, None] + 0.3 * torch.randn(5, 2, 64), centres[labels] + 0.3 * torch.randn(queries, 64)
    assert head(length * support + offset, length * query + offset).argmax(-1).equal(labels)


@pytest.mark.parametrize("name", INDUCTIVE)
def test_groups_and_chunks_of_queries_give_the_logits_of_the_whole(name):
    head, (support, query) = HEADS[name](), episode()
    logits = head(support, query, MASK)
    parts = head.prepare_groups([(support[:1], None), (support[1:3, :2], MASK[1:3, :2]), (support[3:], MASK[3:])])
    assert_close(torch.cat([part(query) for part in parts], -1), logits)
    classes = head.prepare(support, MASK)
    assert_close(classes(query[2:3]), logits[2:3])
    torch.testing.assert_close(classes.topk(query, 2), tuple(logits.topk(2)))
    if classes.can_select:
        assert_close(classes.pairs(query, torch.tensor([5, 1]), torch.tensor([3, 0])), logits[[5, 1], [3, 0]])


def test_wrong_tensors_are_named(head):
    support, query = episode()
    with pytest.raises(ValueError, match="query must have shape"):
        head(support, query[:, 1:])
    with pytest.raises(TypeError, match="query must be"):
        head(support, query.long())
    with pytest.raises(TypeError, match="support_mask must be bool or integer"):
        head(support, query, MASK.float())


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (CosineHead, "scale", 0),
        (LogisticHead, "ridge", float("nan")),
        (MahalanobisHead, "normalize", "no"),
        (BDCSPNHead, "shift", None),
        (LaplacianShotHead, "neighbours", 1.5),
        (PTMAPHead, "rate", 2),
        (TIMHead, "alpha", 0.5),
        (TIMHead, "steps", -1),
    ],
)
def test_wrong_settings_are_named(cls, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        cls(**{name: value})


@pytest.mark.parametrize("shots", [1, 5])
def test_mahalanobis_keeps_its_digits_where_the_scatter_dwarfs_the_ridge(shots):
    support, query = 1000 * torch.randn(5, shots, 32), 1000 * torch.randn(20, 32)
    head = MahalanobisHead(normalize=False)
    torch.testing.assert_close(head(support, query), head(support.double(), query.double()).float())
