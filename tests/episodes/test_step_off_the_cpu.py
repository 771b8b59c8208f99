"""A training step must not leave a GPU waiting for the host. Meta tensors stand in for the GPU's."""

import copy
import functools
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.models import corpus, jobs
from fastproto import devices
from fastproto.episodes import EpisodeSampler, TrainingConfig
from fastproto.episodes.distributed import ProcessGroup
from fastproto.episodes.training import optim
from fastproto.episodes.training.stepper import Stepper
from fastproto.models import MODELS
from fastproto.models.networks import matching
from tests.kernels.test_launches import grids  # noqa: F401

NAMES = ["proto", "hatt", "hapn"]


@pytest.fixture
def launches(grids, monkeypatch):  # noqa: F811
    """Gives a list with an entry for each Triton launch. PyTorch and the ops take the paths that they take on CUDA."""
    monkeypatch.setattr(optim, "_DEVICES_WITH_FUSED_SGD", ("meta",))
    monkeypatch.setattr(sys.modules["torch.optim.sgd"], "_device_dtype_check_for_fused", lambda parameter: None)
    monkeypatch.setattr("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: ["meta"])
    # An op that is watched goes through the dispatcher as one call, which would hide the calls that it makes.
    for module in ("core.op", "core.autograd", "multi_cross_scores"):
        monkeypatch.setattr(sys.modules[f"fastproto.ops.{module}"], "can_skip_dispatcher", lambda tensors: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_sgd_", lambda *_, **__: None, "Meta")
        yield grids


class Calls(TorchDispatchMode):
    """Lists every dispatched call, and apart from that those that compute on the device or allocate there."""

    def __init__(self):
        super().__init__()
        self.all = []
        self.on_device = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.namespace != "fastproto"
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        self.all.append(func)
        if any(x.is_meta for x in tensors) and not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.on_device.append((func, [x.shape for x in tensors]))
        return result


def watched(step, launches):
    launches.clear()
    with Calls() as calls:
        step()
    calls.all += launches
    calls.on_device += launches
    return calls


@pytest.mark.parametrize("name", NAMES)
def test_a_step_makes_no_more_calls_than_the_plain_models(launches, name):
    """Ours also clips the gradients, and the plain step does not."""
    steps = jobs.contenders(jobs.Job(name, True, 4), corpus.synthetic(20, 10), "meta", False, 1)
    for contender in steps.values():
        contender.call()  # the first step also sets up the sampler
    ours = watched(steps["fastproto:"].call, launches)
    assert launches
    plain = watched(steps["plain:"].call, launches)
    assert len(ours.on_device) <= len(plain.on_device)
    assert len(ours.all) <= len(plain.all)
    assert Counter(ours.all)[torch.ops.aten._fused_sgd_.default] == 1


def stepper_of(name):
    data = corpus.synthetic(30, 12)
    model = MODELS[name](corpus.WORDS).to("meta")
    return Stepper(model, data.sentences, EpisodeSampler(data.labels, 20), TrainingConfig())


@pytest.mark.parametrize("name", NAMES)
def test_every_step_has_the_same_shapes(launches, name):
    stepper = stepper_of(name)
    first, second, third = (watched(stepper.step, launches).on_device for _ in range(3))
    assert first == second == third


@pytest.mark.parametrize(("gigabytes", "recomputes"), [(8, True), (15.6, False)])
def test_mlman_recomputes_only_on_a_small_card(launches, monkeypatch, gigabytes, recomputes):
    monkeypatch.setattr(devices, "gpu_memory", lambda device: int(gigabytes * 1e9))
    monkeypatch.setattr(matching.Matcher, "summarise", lambda self, x, mask: x.sum(-2).tile(4))  # the LSTM is slow here
    chunks = []
    checkpoint = matching.checkpoint
    monkeypatch.setattr(matching, "checkpoint", lambda *args, **more: chunks.append(1) or checkpoint(*args, **more))
    stepper_of("mlman").step()
    sys.modules["fastproto.kernels.common.batch"]._describe.cache_clear()  # it remembers this card's workspace
    assert bool(chunks) == recomputes


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")  # of PyTorch's own ops on meta tensors
@pytest.mark.parametrize("place", ["meta", "cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_the_loss_compiles_to_one_graph_for_all_steps(name, place):
    data = corpus.synthetic(8, 6)
    sentences = data.sentences._replace(words=data.sentences.words % 50)
    model = MODELS[name](50, dim=8).to(place)
    sampler = EpisodeSampler(data.labels, 3, queries=1)
    model_of_eager = copy.deepcopy(model)
    stepper, eager = (Stepper(x, sentences, sampler, TrainingConfig(batch=2)) for x in (model, model_of_eager))
    graphs = []
    torch.compiler.reset()
    model.loss = torch.compile(model.loss, fullgraph=True, backend=functools.partial(counted, graphs))
    losses = []
    for each in (stepper, eager):
        torch.manual_seed(0)
        losses.append(torch.stack([each.step() for _ in range(50 if each is stepper else 3)]))
    assert len(graphs) == 1
    assert not model.encoder.words.weight.grad.is_sparse  # which Inductor could not compile
    torch.testing.assert_close(losses[0][:3], losses[1])


def counted(graphs, graph, inputs):
    """Traces backward too."""
    graphs.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def test_a_process_of_a_group_makes_its_gpu_the_current_one(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    for name, value in [("is_initialized", True), ("get_rank", 1), ("get_world_size", 2)]:
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    for is_distributed, device in [(True, "cuda:1"), (True, "cpu"), (False, "cuda:2")]:
        ProcessGroup.of(is_distributed, torch.device(device))
    assert current == [torch.device("cuda:1")]
