"""`topk` on every head, the bound that prunes for it, and the heads that need no training."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastproto import attended_sqdist, models, use_backend
from fastproto.backends import cpp
from fastproto.benchmarks.machine import peak_bytes
from fastproto.models.heads import attention, prepared
from fastproto.models.search import pruning
from fastproto.models.search.hull import HullBound
from fastproto.models.search.topk import best_of
from tests.models.test_models import build, sentences
from tests.support.backends import running_on

HEADS = {
    "proto": lambda D, K: models.ProtoHead(),
    "catt": lambda D, K: models.ContextAttentionHead(),
    "hatt": models.HATTHead,
    "hapn": models.HAPNHead,
    "hatt-mean": lambda D, K: models.HATTHead(D, K, instance_attention=False),
    "nearest": lambda D, K: models.NearestHead(reduce="topk", k=2),
    "subspace": lambda D, K: models.SubspaceHead(),
    "whitened": lambda D, K: models.WhitenedHead(),
    "whitened-subspace": lambda D, K: models.WhitenedHead(models.SubspaceHead()),
}


def awkward(data, N, Q):
    """Support, mask and queries with duplicate shots and classes, absent classes, and K > D."""
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    K, D = data.draw(st.integers(1, 6)), data.draw(st.sampled_from([1, 3, 24]))
    spread, offset = data.draw(st.sampled_from([0, 1e-4, 0.3, 3])), data.draw(st.sampled_from([0, 0, 1000]))
    support = offset + torch.randn(N, 1, D) + spread * torch.randn(N, K, D)
    support[::2, -1], support[5] = support[::2, 0], support[3]
    query = support[torch.randint(N, (Q,))].mean(1) + torch.randn(Q, D) * torch.rand(Q, 1).round()
    return support, data.draw(st.sampled_from([None, torch.rand(N, K) < 0.7, torch.rand(N, K) < 0.003])), query


@settings(max_examples=100)
@given(data=st.data())
def test_no_attention_gets_below_the_bound(data):
    support, mask, query = awkward(data, 40, 30)
    N, K, D = support.shape
    scores = data.draw(
        st.sampled_from([None, torch.randn(N, D).relu(), (8 * torch.randn(N, D)).exp(), torch.zeros(N, D)])
    )
    with running_on(data.draw(st.sampled_from([f"cpp-{name}" for name in cpp.available]))):
        bounds = HullBound(support, mask, scores)(query)
    with use_backend("reference"):
        bounds = bounds.maximum(HullBound(support, mask, scores)(query))
    for sharpness in (0, 1, 100):
        assert (bounds <= attended_sqdist(query, support, sharpness * torch.randn(30, N, K), scores, mask)).all()


@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_the_bound_is_the_distance_to_the_hull(backend):
    support, query, scores = (
        torch.randn(150, 4, 20).double(),
        torch.randn(300, 20).double(),
        torch.rand(150, 20).double(),
    )
    edges = ((support[:, 1:] - support[:, :1]) * scores.sqrt()[:, None]).mT
    offsets = ((query - support[:, :1]) * scores.sqrt()[:, None]).mT
    residual = offsets - edges @ torch.linalg.lstsq(edges, offsets).solution
    with use_backend(backend):
        torch.testing.assert_close(HullBound(support, None, scores)(query), residual.square().sum(1).T)


@pytest.mark.parametrize("name", ["hatt", "hapn"])
@settings(max_examples=40)
@given(data=st.data())
@torch.no_grad()
def test_pruned_equals_exhaustive(name, data):
    support, mask, query = awkward(data, 300, 120)
    dtype, k = data.draw(st.sampled_from([torch.float32, torch.float64])), data.draw(st.integers(1, 5))
    module = HEADS[name](support.shape[2], support.shape[1]).to(dtype).eval()
    module.project.weight.mul_(data.draw(st.sampled_from([1, 10])))
    module.features.conv_final.bias.fill_(data.draw(st.sampled_from([1, 0, -1e9])))
    classes, query = module.prepare(support.to(dtype), mask), query.to(dtype)
    (values, found), logits = classes.topk(query, k), classes(query)
    assert classes._bound is not None
    expected = logits.sort(descending=True, stable=True)
    if name == "hatt":
        assert torch.equal(values, expected.values[:, :k])
        assert torch.equal(found, expected.indices[:, :k])
    elif dtype == torch.float64:  # HAPN's pairs are summed in another order, and its attention can magnify that
        torch.testing.assert_close(values, expected.values[:, :k])
        torch.testing.assert_close(logits.gather(1, found), values)
    assert all(len(set(row)) == k for row in found.tolist())


@pytest.mark.parametrize(("slack", "pairs", "whole"), [(0.01, 200, 0), (10, 40, 20)])
def test_it_scores_few_classes_or_gives_up_early(slack, pairs, whole):
    distances, scored = torch.rand(20, 1000) + 1, [0, 0]

    def score_pairs(rows, classes):
        scored[0] += len(rows)
        return -distances[rows, classes]

    def score_all(rows):
        scored[1] += len(rows)
        return (-distances[rows]).topk(1)

    found = pruning.search(distances - slack * torch.rand(20, 1000).sqrt(), 1, score_pairs, score_all, 6)
    assert torch.equal(found[1][:, 0], distances.argmin(1))
    assert scored[0] <= pairs
    assert scored[1] == whole


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("masked", [False, True])
def test_topk_select_and_gradients_on_every_head(name, masked, monkeypatch):
    monkeypatch.setattr(prepared, "_NUMBERS_AT_ONCE", 20_000)
    module, support = HEADS[name](6, 3).double().eval(), torch.randn(400, 3, 6).double().requires_grad_()
    query, mask = torch.randn(100, 6).double().requires_grad_(), torch.rand(400, 3) < 0.7 if masked else None
    classes = module.prepare(support, mask)
    results = classes.topk(query, 3), classes(query).topk(3)
    torch.testing.assert_close(results[0], tuple(results[1]))
    leaves = [support, query, *module.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(x[0].sin().sum(), leaves, retain_graph=True) for x in results))
    with torch.no_grad():
        torch.testing.assert_close(classes.topk(query.view(2, 50, 6), 3)[1].view(100, 3), results[1].indices)
        chosen, rows = classes.select(results[1].indices), torch.arange(100)[:, None]
        torch.testing.assert_close(chosen(query[:, None])[:, 0], results[1].values)
        torch.testing.assert_close(
            chosen.attention(query[:, None])[:, 0], classes.attention(query)[rows, results[1].indices]
        )


@pytest.mark.parametrize("name", ["proto", "hatt", "subspace"])
def test_topk_holds_no_matrix_even_with_gradients_on(name):
    """The logits alone would take 400 MB."""
    support = torch.randn(10_000, 1, 4) + 0.01 * torch.randn(10_000, 2, 4)
    classes, query = HEADS[name](4, 2).eval().prepare(support), torch.randn(10_000, 4, requires_grad=True)
    peak = peak_bytes(lambda: classes.topk(query), "cpu")
    if peak is None:
        pytest.skip("this system cannot reset a process's peak memory")
    assert peak < 300e6


def test_a_nan_in_the_support_is_not_pruned_away(monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 50)
    support = torch.randn(300, 2, 16)
    support[77, 1, 3] = torch.nan
    values, found = models.HATTHead(16, 2).eval().prepare(support).topk(torch.randn(120, 16))
    assert values.isnan().all()
    assert (found == 77).all()


@pytest.mark.parametrize(("K", "D"), [(1, 5), (4, 9), (9, 4)])
def test_the_subspace_head_solves_its_least_squares(K, D):
    support, query, mask = (
        1000 + torch.randn(5, K, D).double(),
        1000 + torch.randn(3, D).double(),
        torch.rand(5, K) < 0.8,
    )
    mask[:, 0], mask[4] = True, False
    classes = models.SubspaceHead(0.7).prepare(support.masked_fill(~mask[..., None], torch.nan), mask)
    logits, weights = classes(query), classes.attention(query)
    for n, shots in enumerate(support[n][mask[n]] for n in range(4)):
        spread, offsets = shots - shots.mean(0), query - shots.mean(0)
        a = torch.linalg.solve(spread @ spread.T + 0.7 * torch.eye(len(shots)).double(), spread @ offsets.T).T
        torch.testing.assert_close(logits[:, n], -(offsets - a @ spread).square().sum(1) - 0.7 * a.square().sum(1))
        torch.testing.assert_close(weights[:, n, mask[n]], a + 1 / len(shots))
    assert logits[:, 4].isneginf().all()
    single = models.SubspaceHead(0.7)(support.float(), query.float(), mask)
    torch.testing.assert_close(single, logits.float(), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("shrinkage", [0.5, 0.9])
def test_the_whitened_head_is_a_cosine_after_whitening(shrinkage):
    support, query = torch.randn(6, 4, 5).double() * torch.arange(1, 6), torch.randn(3, 5).double()
    covariance = (support - support.mean(1, keepdim=True)).flatten(0, 1).T.cov()
    values, vectors = torch.linalg.eigh(
        (1 - shrinkage) * covariance + shrinkage * covariance.trace() / 5 * torch.eye(5)
    )
    shots, asked = (
        torch.nn.functional.normalize((x - support.mean((0, 1))) @ (vectors / values.sqrt()), dim=-1)
        for x in (support, query)
    )
    cosine = torch.cosine_similarity(asked[:, None], shots.mean(1), -1)
    torch.testing.assert_close(
        models.WhitenedHead(None, shrinkage)(support, query), 2 * cosine - 2, rtol=1e-6, atol=1e-6
    )
    torch.testing.assert_close(
        models.WhitenedHead(None, shrinkage)(support.expand(2, -1, -1, -1), query)[1],
        2 * cosine - 2,
        rtol=1e-6,
        atol=1e-6,
    )


@pytest.mark.parametrize("size", [2, 7])
def test_a_shortlist_rescores_its_classes_and_no_others(size):
    model, support, query = build(models.MLMAN), sentences(7, 2), sentences(5)
    (classes,) = model.prepare_groups([(model.encode(support), None)], shortlist=size)
    asked = model.as_query(model.encode(query))
    logits, listed = classes(asked), torch.zeros(5, 7).bool().scatter(1, classes.candidates(asked), True)
    assert listed.sum() == 5 * size
    torch.testing.assert_close(logits, model(support, query).masked_fill(~listed, -torch.inf))
    torch.testing.assert_close(classes.topk(asked, 2), tuple(logits.topk(2)))


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("k", [1, 3])
@torch.no_grad()
def test_topk_equals_exhaustive_scoring_on_queries_that_are_not_finite(name, value, k):
    head = HEADS[name](8, 2).eval()
    mask = torch.ones(2000, 2, dtype=torch.bool)
    mask[[0, 2]] = False
    query = torch.randn(40, 8)
    query[1, 3] = value
    for classes in (head.prepare(torch.randn(2000, 2, 8), mask), head.prepare(torch.randn(2000, 2, 8))):
        expected = best_of(classes(query), k)
        torch.testing.assert_close(classes.topk(query, k), expected, equal_nan=True, atol=1e-4, rtol=1e-4)
