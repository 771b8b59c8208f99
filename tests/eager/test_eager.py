"""What the common table of cases does not show of the `torch` back end: its memory, shortcuts and other devices."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastproto
from fastproto import eager, reference
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import BY_TITLE, SPECS
from fastproto.ops.core.execute import Executor
from tests.support.accuracy import check, label
from tests.support.backends import running_on

DISTANCES = BY_TITLE["weighted_sqdist"]
LARGE = {"Q": 600, "N": 200, "K": 5, "T": 3000, "A": 5000, "B": 5000, "R": 1, "D": 384, "H": 128, "E": 60}


@pytest.fixture(autouse=True)
def on_torch():
    with running_on("torch"):
        yield


class Results(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.dtypes = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and not op.is_view and not op._schema.is_mutable:
                self.largest = max(self.largest, x.numel())
                self.dtypes.add(x.dtype)
        return result


@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_on_another_device_it_is_bounded_never_waits_and_needs_no_float64(spec, monkeypatch):
    """Meta tensors hold no values, so whatever would wait for a device raises."""
    seen = Results()
    for name in ("_eager_forward", "_eager_backward"):

        def watched(*args, run=getattr(Executor, name)):  # noqa: B008
            with seen:
                return run(*args)

        monkeypatch.setattr(Executor, name, watched)
    with torch.device("meta"):
        args = spec.make({axis: LARGE[axis] for axis in spec.axes}, (2,), device="meta")
    results, _ = evaluate(spec.op, args)
    assert 0 < seen.largest <= max(2 * eager.chunks.NUMBERS_ELSEWHERE, *(x.numel() for x in [*args, *results]))
    assert torch.float64 not in seen.dtypes


@pytest.fixture
def differences(monkeypatch):
    """Gives a list that gets the number of pairs of each measurement from differences."""
    counts = []
    close_pairs = eager.weighted_sqdist._Expansion._close_pairs

    def counted(expansion):
        close = close_pairs(expansion)
        counts.append(expansion.excess.numel() if close is None else len(close[0]))
        return close

    monkeypatch.setattr(eager.weighted_sqdist._Expansion, "_close_pairs", counted)
    return counts


@pytest.mark.parametrize("weighted", [False, True])
def test_products_serve_all_but_the_close_pairs(differences, weighted):
    query, prototypes = torch.randn(2, 100, 200) + 1000, torch.randn(90, 200) + 1000
    prototypes[:3] = query[0, 0]
    prototypes[3] = query[1, 7] + 1e-3
    args = [query, prototypes, torch.rand(90, 200) if weighted else None]
    distances = DISTANCES.op(*args)
    assert differences == [4]
    assert distances[0, 0, :3].tolist() == [0, 0, 0]
    exact = reference.weighted_sqdist(*(x if x is None else x.double() for x in args))
    torch.testing.assert_close(distances.double(), exact, rtol=2e-6, atol=0)
    check(DISTANCES, args)


@pytest.mark.parametrize("stranger", [1e7, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("side", [0, 1])
def test_a_stranger_costs_the_other_distances_no_digits(differences, stranger, side):
    args = [torch.randn(100, 200), torch.randn(90, 200)]
    args[side][5, 7] = stranger
    torch.testing.assert_close(DISTANCES.op(*args), DISTANCES.formula(*args), rtol=2e-6, atol=0, equal_nan=True)
    assert differences


@pytest.mark.parametrize("title", ["weighted_sqdist", "attended_sqdist", "class_scores:max"])
def test_clusters_that_are_far_apart(title):
    """No one centre suits both. A query attends to its own cluster's shots."""
    spec = BY_TITLE[title]
    args = spec.make({axis: {"Q": 64, "N": 64, "K": 4, "T": 256, "D": 200}[axis] for axis in spec.axes})
    for vectors in args[:2]:
        vectors[..., ::2, :] += 10_000
    if title == "attended_sqdist":
        args[2][::2, :, ::2] += 50
        args[2][1::2, :, 1::2] += 50
        args[3:] = args[3].abs(), None
    check(spec, [x.abs() if title == "weighted_sqdist" and x is args[-1] else x for x in args])


@pytest.mark.parametrize("title", ["weighted_sqdist", "nearest_prototypes", "attended_sqdist"])
@pytest.mark.parametrize("mean", [0.0, 1000.0])
@pytest.mark.parametrize("batch", [[(2,), (), (), (), ()], [(), (2,), (), (), ()], [(), (), (2,), (3, 1), (2,)]])
def test_scores_that_are_not_negative_take_the_shortcut(title, mean, batch):
    spec = BY_TITLE[title]
    sizes = {axis: {"Q": 70, "N": 60, "K": 3, "D": 130}[axis] for axis in spec.axes}
    args = spec.make(sizes, batch[: len(spec.args)], mean=mean)
    check(spec, [x.relu() if name == "feature_scores" else x for name, x in zip(spec.args, args, strict=True)])


def test_a_large_search_finds_the_first_of_equal_prototypes_in_any_block():
    prototypes = torch.randn(20_001, 8)
    prototypes[[40, 9000, 20_000]] = prototypes[17_000].clone()
    prototypes[12_345] = torch.nan
    distances, indices = fastproto.nearest_prototypes(prototypes[[40] * 9], prototypes, 5)
    assert indices.tolist() == [[12_345, 40, 9000, 17_000, 20_000]] * 9
    assert not distances[:, 1:].any()


def test_integers_stay_exact_and_keep_their_ties(differences):
    query, prototypes = (torch.randint(2, (rows, 128)).float() for rows in (70, 300))
    expected = reference.nearest_prototypes(query, prototypes, 5)
    torch.testing.assert_close(fastproto.nearest_prototypes(query, prototypes, 5), expected, rtol=0, atol=0)
    assert differences == [0]


def test_a_large_k_is_not_taken_one_winner_at_a_time(monkeypatch):
    monkeypatch.setattr(eager.class_scores, "first_maxima_by_group", None)
    labels = torch.cat([torch.zeros(900), torch.arange(-1, 99)]).long().expand(2, -1)
    args = [torch.randn(2, 20, 16), torch.randn(1000, 16), labels]
    op, formula = (functools.partial(x.class_scores, classes=100, reduce="topk", k=300) for x in (fastproto, reference))
    actual, grads = evaluate(op, args)
    torch.testing.assert_close(actual, evaluate(formula, args, grads)[0], rtol=1e-4, atol=1e-3)


def test_products_are_left_alone_where_pytorch_would_round_them(differences):
    torch.set_float32_matmul_precision("medium")
    try:
        check(DISTANCES, [torch.randn(100, 200), torch.randn(90, 200)])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert differences == []


@pytest.mark.parametrize("reduce", ["topk", "logsumexp"])
def test_the_spare_tiles_of_another_device_change_nothing(monkeypatch, reduce):
    monkeypatch.setattr(eager.groups, "_can_read_freely", lambda x: False)
    monkeypatch.setattr(eager.chunks, "NUMBERS_ON_CPU", 1 << 12)
    args = [torch.randn(2, 9, 7), torch.randn(300, 7), (torch.rand(2, 300) ** 3 * 9).long() - 1]
    op, formula = (functools.partial(x.class_scores, classes=8, reduce=reduce, k=3) for x in (fastproto, reference))
    actual, grads = evaluate(op, args)
    torch.testing.assert_close(actual, evaluate(formula, args, grads)[0])


def test_a_search_for_no_class_measures_nothing(monkeypatch):
    monkeypatch.setattr(reference, "weighted_sqdist", None)
    query = torch.ones(3, 2, requires_grad=True)
    distances, _ = fastproto.nearest_prototypes(query, torch.ones(5, 2), 0)
    assert distances.shape == (3, 0)
    assert not torch.autograd.grad(distances.sum(), query)[0].any()


def test_a_fused_layer_in_a_traced_graph_runs_in_chunks(monkeypatch):
    from fastproto.ops.layers import word_attention

    monkeypatch.setattr(eager.chunks, "NUMBERS_ON_CPU", 64)
    args = [torch.randn(shape) for shape in [(5, 6, 3), (4, 3, 3), (4,), (2, 4), (2,), (2,)]] + [torch.rand(5, 6) < 0.7]
    actual, grads = evaluate(word_attention.OP, args)
    torch.testing.assert_close(actual, evaluate(word_attention.OP.formula, args, grads)[0])
