"""The search through bytes, and products of bfloat16 pairs, with each way that a CPU has of computing them."""

import math

import pytest
import torch

import fastproto
from fastproto import reference
from fastproto.backends import cpp
from fastproto.diagnostics.accuracy import evaluate, is_float, share_of_tolerance
from fastproto.models import ProtoHead
from fastproto.ops.layers.nearest_means import indexed_rows, nearest_means
from fastproto.ops.quantised_prototypes import QuantisedPrototypes
from tests.support.backends import running_on

# An instruction set; whether the CPU's own extensions are on; and whether they are imitated.
WAYS = {
    "avx2": ("avx2", False, False),
    "avx512 alone": ("avx512", False, False),
    "avx512 with extensions": ("avx512", True, False),
    "portable": ("portable", False, False),
    "portable imitating": ("portable", False, True),
    "avx2 imitating": ("avx2", False, True),
}


@pytest.fixture(params=WAYS)
def way(request):
    name, real, imitated = WAYS[request.param]
    with running_on(f"cpp-{name}"):
        cpp.native.use_extensions(real, imitated)
        try:
            yield request.param
        finally:
            cpp.native.use_extensions(True, False)


def with_rows(x, values):
    for row, value in enumerate(values):
        x[7 * row + 1, row % x.shape[1]] = value
    return x


DATA = {
    "normal": torch.randn,
    "far from the origin": lambda *shape: 1000 + torch.randn(*shape),
    "signs": lambda *shape: torch.randn(*shape).sign(),
    "all alike": lambda N, D: torch.randn(N, 1).sign() * torch.ones(D),  # the largest sums that bytes can have
    "one feature dominates": lambda N, D: torch.randn(N, D) * (1 + 1e4 * (torch.arange(D) == 3)),
    "tight clusters": lambda N, D: 100 * torch.randint(2, (N, 1)) + 1e-3 * torch.randn(N, D),
    "many ties": lambda N, D: torch.eye(D)[torch.randint(D, (N,))],
    "on a line": lambda N, D: torch.randn(N, 1) * torch.linspace(-1, 1, D),
    "any scale": lambda N, D: torch.randn(N, D) * 10 ** torch.randint(-30, 20, (N, 1)).float(),
    "tiny": lambda *shape: 1e-20 * torch.randn(*shape),
    "not finite": lambda *shape: with_rows(torch.randn(*shape), [math.nan, math.inf, -math.inf, 3e38]),
    "bfloat16": lambda *shape: torch.randn(*shape).bfloat16(),
}


@pytest.mark.parametrize(("kind", "D"), [*((kind, 150) for kind in DATA), ("normal", 1100), ("all alike", 1100)])
def test_a_search_through_bytes_has_the_bits_of_the_distances(way, kind, D, threads):
    threads(1)
    query, prototypes = DATA[kind](69, D), DATA[kind](2050, D)
    query[5] = prototypes[1000]
    expected = reference.smallest(fastproto.weighted_sqdist(query, prototypes), 3)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(fastproto.nearest_prototypes(query, prototypes, 3), expected, **exactly)
    stored = QuantisedPrototypes.of(prototypes)
    for rows in (slice(None), slice(5, 6), slice(0, 3), slice(20, 25)):
        torch.testing.assert_close(stored.nearest(query[rows], 3), [x[rows] for x in expected], **exactly)


def test_the_codes_and_their_error_bound(way):
    stored = QuantisedPrototypes.of(torch.randn(50, 200) * torch.rand(50, 1) + 3)
    codes = stored.codes.view(torch.uint8).double() - 128
    step, error, norm, square = stored.facts.double().unbind(1)
    centred = (stored.prototypes - stored.centre).double()
    true_error = (centred - step[:, None] * codes[:, :200]).norm(dim=1)
    assert ((true_error <= error) & (error < 0.02 * norm) & (square < centred.square().sum(1))).all()
    assert codes.view(50, 2, 32, 2, 2).square().sum((2, 4)).max() <= 256**2


@torch.no_grad()
def test_a_prepared_set_is_quantised_once_and_shared_among_threads(way, threads):
    threads(3)
    mask = torch.arange(6200)[:, None] != 1
    classes = ProtoHead().prepare(torch.randn(6200, 1, 64), mask)
    query = torch.randn(2, 1, 64)
    assert torch.equal(classes.topk(query, 5)[1], classes(query).topk(5).indices)
    stored = classes.quantised
    assert torch.equal(classes.topk(query[0], 5)[0], classes(query[0]).topk(5).values)
    assert classes.quantised is stored is not None


@pytest.mark.parametrize(("Tq", "Ts", "D"), [(20, 33, 17), (70, 40, 200), (300, 530, 130)])
@pytest.mark.parametrize("offset", [0, 30])
def test_cross_attention_in_bfloat16(way, Tq, Ts, D, offset):
    query, support = ((offset + torch.randn(2, T, D)).bfloat16() for T in (Tq, Ts))
    masks = torch.rand(2, Tq) < 0.95, torch.rand(2, Ts) < 0.9
    query[~masks[0]] = math.nan
    results = [
        function(query.to(dtype), support.to(dtype), *masks, 1 / D)
        for function, dtype in [(fastproto.cross_attention, query.dtype), (reference.cross_attention, query.dtype)]
    ]
    exact = reference.cross_attention(query.double(), support.double(), *masks, 1 / D)
    assert max(map(share_of_tolerance, *results, exact)) < 0.25


def shares_in_bfloat16(name, arguments):
    """Of the tolerance, for each result and gradient."""
    formula = getattr(reference, name)
    actual, grads = evaluate(getattr(fastproto, name), arguments)
    plain, _ = evaluate(formula, arguments, grads)
    exact, _ = evaluate(formula, [x.double() if is_float(x) else x for x in arguments], grads)
    return list(map(share_of_tolerance, actual, plain, exact))


@pytest.mark.parametrize(("pairs", "Tq", "Ts", "D"), [(2, 20, 33, 33), (2, 70, 40, 600), (1, 1030, 500, 40)])
@pytest.mark.parametrize("offset", [0, 30])
def test_the_gradients_of_cross_attention_in_bfloat16(way, pairs, Tq, Ts, D, offset, threads):
    threads(2)
    query, support = ((offset + torch.randn(pairs, T, D)).bfloat16() for T in (Tq, Ts))
    masks = torch.rand(pairs, Tq) < 0.95, torch.rand(pairs, Ts) < 0.9
    query[~masks[0]] = math.nan
    assert max(shares_in_bfloat16("cross_attention", [query, support, *masks, 1 / D])) < 0.25


@pytest.mark.parametrize(("Q", "D", "H"), [(1, 33, 5), (70, 130, 40), (9, 600, 150)])
@pytest.mark.parametrize(("query_scale", "offset"), [(1, 0), (1e-3, 0), (1, 5)])
def test_multi_cross_scores_of_bfloat16_keep_the_digits_of_float32(way, Q, D, H, query_scale, offset):
    query = offset + query_scale * torch.randn(Q, D)
    support = offset + torch.randn(5, 3, D)
    weight = torch.randn(H, 4 * D) / (4 * D) ** 0.5 / (1 + offset**2)
    scores, *gradients = shares_in_bfloat16("multi_cross_scores", [x.bfloat16() for x in (query, support, weight)])
    assert scores < 1
    assert max(gradients) < 0.25


def test_an_infinite_bfloat16_feature_saturates_its_scores(way):
    query, support, weight = torch.rand(3, 70) + 1, torch.rand(2, 2, 70) + 1, torch.rand(20, 280) + 1
    query[1, 4] = math.inf
    scores = fastproto.multi_cross_scores(query.bfloat16(), support.bfloat16(), weight.bfloat16())
    tanh_error = 3 * torch.finfo(torch.float32).eps  # the bound that vec_math.h states
    torch.testing.assert_close(scores, torch.full((3, 2, 2), 20.0), rtol=tanh_error, atol=0)


def assert_answers_of_the_head(rows, N, K, Q, k):
    shots = torch.randint(len(rows), (3, N, K))
    shots[1, :, 1:].masked_fill_(torch.rand(N, K - 1) < 0.3, -1)
    queries = torch.randint(len(rows), (3, Q))
    truth = torch.randint(N, (3, Q))
    _, ranked = ProtoHead().prepare(rows[shots], shots >= 0).topk(rows[queries], k)
    best, is_among_best = nearest_means(indexed_rows(rows), shots, queries, truth, k)
    assert torch.equal(best, ranked[..., 0])
    assert torch.equal(is_among_best, (ranked == truth[..., None]).any(-1))


@pytest.mark.parametrize("kind", [kind for kind in DATA if kind not in ("not finite", "any scale")])
def test_episodes_from_row_numbers_have_the_answers_of_the_head(way, kind):
    rows = DATA[kind](300, 150)
    for N, K, Q, k in [(1, 1, 1, 1), (3, 1, 20, 2), (5, 5, 75, 1), (7, 2, 97, 3), (8, 9, 97, 3), (37, 3, 200, 5)]:
        assert_answers_of_the_head(rows, N, K, Q, k)


@pytest.mark.parametrize("D", [1, 7, 1100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_episodes_from_row_numbers_take_any_width_and_stride(way, D, dtype):
    for N in (6, 9):
        assert_answers_of_the_head(torch.randn(D, 100, dtype=dtype).T, N, K=2, Q=40, k=3)


def test_rows_whose_distances_could_overflow_are_not_indexed(way):
    assert indexed_rows(DATA["not finite"](40, 8)) is None
    assert indexed_rows(1e19 * torch.randn(40, 8)) is None
    assert indexed_rows(torch.randn(40, 8).index_fill(0, torch.tensor([3]), math.nan)) is None
