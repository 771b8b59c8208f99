import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.classes.synthetic import chunked
from fastproto import nearest_prototypes, reference, weighted_sqdist
from fastproto.benchmarks.machine import peak_bytes


def assert_exhaustive(query, prototypes, k, scores=None):
    """The same bits as picking from the whole matrix."""
    expected = reference.smallest(weighted_sqdist(query, prototypes, scores), k)
    torch.testing.assert_close(
        nearest_prototypes(query, prototypes, k, scores), expected, rtol=0, atol=0, equal_nan=True
    )


def test_known_values_and_ties(device):
    prototypes = torch.tensor([[5.0], [1], [-1], [0], [1]], device=device)
    distances, indices = nearest_prototypes(torch.zeros(1, 1, device=device), prototypes, 4)
    assert (distances.tolist(), indices.tolist(), indices.dtype) == ([[0, 1, 1, 1]], [[3, 1, 2, 4]], torch.int64)


@pytest.mark.parametrize("k", [0, 1, 17, 140])
def test_any_k_among_many_ties(device, k):
    assert_exhaustive(
        torch.randint(3, (3, 2), device=device).float(), torch.randint(3, (140, 2), device=device).float(), k
    )


def test_nan_comes_first_and_infinity_last(device):
    prototypes = torch.tensor([[torch.inf], [2], [torch.nan], [torch.inf], [1]], device=device)
    assert nearest_prototypes(torch.zeros(1, 1, device=device), prototypes, 5)[1].tolist() == [[2, 4, 1, 0, 3]]


@pytest.mark.parametrize(("in_query", "in_prototype"), [(0, 3e38), (0, 1e20), (1e19, -1e19)])
def test_an_overflow_under_a_score_of_zero_counts_as_in_the_distance(device, in_query, in_prototype):
    query, prototypes, scores = torch.randn(4, 16), torch.randn(300, 16), torch.ones(300, 16)
    prototypes[250] += 10
    query[:, 3], prototypes[250, 3], scores[:, 3] = in_query, in_prototype, 0
    args = [x.to(device) for x in (query, prototypes, scores)]
    expected = reference.smallest(weighted_sqdist(*args), 1)
    torch.testing.assert_close(nearest_prototypes(*args[:2], 1, args[2]), expected, equal_nan=True)


@given(data=st.data())
def test_the_margin_loses_no_winner(fast_device, threads, data):
    """Near-duplicates in distant clusters, at scales where squares underflow or overflow, with scores of any sign."""
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    threads(data.draw(st.sampled_from([1, 2, 7])))
    Q, N, D = (data.draw(st.sampled_from(sizes)) for sizes in ([1, 9, 70], [5, 300, 5000], [1, 19, 230, 1100]))
    apart, scale = (data.draw(st.sampled_from(x)) for x in ([0, 30, 1e4], [1, 1, 1e-22, 1e15]))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float32, torch.float64, torch.bfloat16]))
    centres = apart * torch.randn(3, D)
    query, prototypes = (scale * (centres[torch.randint(3, (n,))] + torch.randn(n, D)) for n in (Q, N))
    prototypes[::3] = prototypes[0] * (1 + 1e-7 * torch.randn(len(prototypes[::3]), D))
    query[0] = data.draw(st.sampled_from([prototypes[0], query[0], query[0] * torch.nan]))
    scores = data.draw(st.sampled_from([None, torch.rand(N, D), torch.randn(N, D), torch.zeros(N, D)]))
    query, prototypes, scores = (x if x is None else x.to(fast_device, dtype) for x in (query, prototypes, scores))
    assert_exhaustive(query, prototypes, data.draw(st.integers(1, 5)), scores)


@pytest.mark.parametrize(("k", "error"), [(-1, ValueError), (4, ValueError), (1.0, TypeError), (None, TypeError)])
def test_a_wrong_k_is_named(k, error):
    with pytest.raises(error, match="nearest_prototypes: k must be"):
        nearest_prototypes(torch.ones(2, 5), torch.ones(3, 5), k)


def test_there_is_no_matrix():
    query, prototypes = torch.randn(5000, 8), torch.randn(50_000, 8)
    peak = peak_bytes(lambda: nearest_prototypes(query, prototypes, 5), "cpu")
    if peak is None:
        pytest.skip("this system cannot reset a process's peak memory")
    assert peak < 30e6


def test_the_benchmarks_baseline_finds_the_same():
    query, prototypes = torch.randn(600, 8).double(), torch.randn(9000, 8).double()
    torch.testing.assert_close(chunked(query, prototypes, 5), nearest_prototypes(query, prototypes, 5))
