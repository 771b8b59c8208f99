"""What the host does for a GPU: how many launches it makes, how large they are, and that it never waits.

Meta tensors stand in for a GPU with 80 GB. They hold no values, so anything that would read one back raises.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastproto
from bench.models import corpus
from fastproto import backends, devices
from fastproto.diagnostics.accuracy import is_float
from fastproto.diagnostics.cases import SPECS
from fastproto.episodes import EpisodeSampler, TrainingConfig
from fastproto.episodes.evaluation import scorer
from fastproto.episodes.training.stepper import Stepper
from fastproto.models import MODELS
from fastproto.ops.core.execute import as_tuple
from fastproto.settings.evaluation import EvaluationConfig
from tests.support.accuracy import label

triton = pytest.importorskip("triton")

MULTIPROCESSORS = 132  # of an H100
FIVE_WAY = {"Q": 25, "N": 5, "K": 5, "T": 40, "A": 40, "B": 200, "R": 1, "D": 230, "H": 230, "E": 60}


@pytest.fixture
def grids(monkeypatch):
    """Gives a list that gets the number of programs of each launch."""
    launched = []

    def launcher(kernel, grid):
        return lambda *_, **__: launched.append(grid[0])

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", launcher)
    monkeypatch.setattr(backends.triton, "obstacle", lambda device_type: None)
    monkeypatch.setattr(devices, "gpu_memory", lambda device: 80_000_000_000 if device.type == "meta" else 0)
    with fastproto.use_backend("triton"):
        yield launched
    backends.pick.cache_clear()


def both_passes(grids, spec, sizes):
    """The grids of forward, and those of backward."""
    with torch.device("meta"):
        args = spec.make({axis: (FIVE_WAY | sizes)[axis] for axis in spec.axes}, device="meta")
    leaves = [x.requires_grad_() for x in args if is_float(x)]
    outputs = as_tuple(spec.op(*args))
    forward = len(grids)
    torch.autograd.grad(outputs, leaves, [torch.ones_like(x) for x in outputs])
    return grids[:forward], grids[forward:]


@pytest.mark.parametrize("spec", SPECS, ids=label)
@pytest.mark.parametrize("sizes", [{}, {"Q": 400, "N": 100, "T": 512, "A": 512, "B": 512, "D": 768}], ids=label)
def test_one_launch_forward_and_two_backward(grids, spec, sizes):
    forward, backward = both_passes(grids, spec, sizes)
    assert len(forward) == 1
    assert 1 <= len(backward) <= (3 if spec.name == "multi_cross_scores" else 2)


@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_one_long_sequence_or_one_query_fills_the_gpu(grids, spec):
    forward, backward = both_passes(grids, spec, {"Q": 1, "N": 100_000, "T": 100_000, "A": 4096, "B": 4096})
    assert forward[0] >= MULTIPROCESSORS
    # Some backward kernels read only the winners, of which there are few.
    assert (max if spec.name in ("nearest_prototypes", "conv_max_pool", "class_scores", "maxsim") else min)(
        backward[:2]
    ) >= MULTIPROCESSORS


class BlockingCopies(TorchDispatchMode):
    """Lists the calls that bring data from the CPU and would wait for it to arrive."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        reads_cpu = any(isinstance(x, torch.Tensor) and x.is_cpu and x.dim() > 0 for x in tree_leaves(args))
        is_literal = func is torch.ops.aten.lift_fresh.default  # torch.tensor(..., device=...)
        on_device = any(isinstance(x, torch.Tensor) and x.is_meta for x in tree_leaves(result))
        if on_device and (reads_cpu or is_literal) and not (kwargs or {}).get("non_blocking"):
            self.found.append(str(func))
        return result


def test_a_blocking_copy_is_noticed():
    x, rows = torch.empty(3, device="meta"), torch.tensor([0, 1])
    with BlockingCopies() as copies:
        x[devices.upload(rows, x.device)]
        x[rows.to(x.device)]
        x[rows]
    assert copies.found == ["aten._to_copy.default", "aten.index.Tensor"]


def stepper_of(name):
    data = corpus.synthetic(20, 10)
    model = MODELS[name](corpus.WORDS).to("meta")
    return Stepper(model, data.sentences, EpisodeSampler(data.labels, 20), TrainingConfig())


@pytest.mark.lengthy
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_never_waits(grids, name):
    stepper = stepper_of(name)
    assert stepper.step().is_meta
    assert 0 < len(grids) <= 30
    with BlockingCopies() as copies:
        stepper.step()
    assert copies.found == []


def test_mlman_runs_its_whole_lstm_once_for_each_side(grids, monkeypatch):
    calls, lstm = [], torch.lstm
    monkeypatch.setattr(torch, "lstm", lambda *args: calls.append(args) or lstm(*args))
    stepper_of("mlman").step()
    assert len(calls) == 2
    for _, _, weights, *_, bidirectional, _ in calls:
        assert bidirectional
        assert len({id(weight._base) for weight in weights}) == 1


@pytest.mark.lengthy
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("way", "episodes"), [(5, 3000), (300, 2)])
@torch.no_grad()
def test_evaluation_waits_only_at_its_end(grids, monkeypatch, name, way, episodes):
    if name == "mlman":
        way, episodes = min(way, 20), min(episodes, 50)
    data, reads = corpus.synthetic(300, 10), []
    monkeypatch.setattr(scorer, "_read_into", lambda tally, unread, threshold: reads.append(len(unread)))
    model = MODELS[name](corpus.WORDS).to("meta").eval()
    sampler = EpisodeSampler(data.labels, way, queries=1)

    def evaluate():
        inputs = model.encoder.placed(data.sentences)
        scorer.EpisodeScorer(model, inputs, sampler, EvaluationConfig(episodes=episodes, top_k=3), None).tally()

    evaluate()
    assert grids
    assert len(reads) == 1
    assert reads[0] > 0
    with BlockingCopies() as copies:
        evaluate()
    assert copies.found == []


def test_chunks_follow_the_memory(monkeypatch):
    sizes = []
    for gigabytes in (0, 8, 80):
        monkeypatch.setattr(devices, "gpu_memory", lambda device, size=gigabytes * 10**9: size)
        sizes.append(devices.chunk_size(1000, torch.device("cpu")))
    assert sizes == [1000, 3000, 32_000]
