"""What only a GPU can show."""

import pytest
import torch

import fastproto
from bench.models import corpus
from fastproto.data import synthetic_sample
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.cases import SPECS
from fastproto.episodes import EpisodeSampler, TrainingConfig, train
from fastproto.episodes import evaluate as accuracy
from fastproto.episodes.training.stepper import Stepper
from fastproto.models import MODELS
from tests.support.accuracy import check, label
from tests.support.backends import GPU, running_on

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
every_op = pytest.mark.parametrize("spec", SPECS, ids=label)


@pytest.fixture(params=GPU)
def gpu(request):
    with running_on(request.param) as device:
        yield device


def warmed_up(spec, gpu):
    """Arguments to run on, others of the same shape, the results of those, and the output gradients."""
    args, later = (spec.make(spec.large[0], device=gpu) for _ in range(2))
    expected, grads = evaluate(spec.op, later)
    torch.cuda.synchronize()
    return args, later, expected, grads


@every_op
def test_a_side_stream(gpu, spec):
    """The inputs arrive late on that stream, so a kernel on any other would read the old ones."""
    args, later, expected, grads = warmed_up(spec, gpu)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for old, new in zip(args, later, strict=True):
            old.copy_(new)
        results, _ = evaluate(spec.op, args, grads)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected)


@every_op
def test_graph_capture(gpu, spec):
    """Capture also fails if anything waits for the GPU."""
    args, later, expected, grads = warmed_up(spec, gpu)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        evaluate(spec.op, args, grads)
    with torch.cuda.graph(graph, stream=stream):
        results, _ = evaluate(spec.op, args, grads)
    for old, new in zip(args, later, strict=True):
        old.copy_(new)
    graph.replay()
    torch.testing.assert_close(results, expected)


@every_op
def test_memory_is_bounded(gpu, spec, monkeypatch):
    monkeypatch.setattr("fastproto.devices.gpu_memory", lambda device: 0)  # the smallest chunks
    sizes = spec.sizes[0] | {axis: 1000 for axis in spec.axes if axis in "QN"} | {"D": 230}
    args = spec.make(sizes, device=gpu)
    evaluate(spec.op, args)  # cuBLAS takes a workspace on its first call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    evaluate(spec.op, args)
    assert torch.cuda.max_memory_allocated() - before < 200e6  # one Q × N × D tensor is 920 MB


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_a_gpu_that_is_not_current(gpu, spec):
    with torch.cuda.device(0):
        check(spec, spec.make(device="cuda:1"))
        assert torch.cuda.current_device() == 0


def test_a_cpu_mask_with_gpu_data():
    with pytest.raises(ValueError, match="mask must be on cuda"):
        fastproto.masked_max_pool(torch.ones(2, 3, device="cuda"), torch.ones(2, dtype=torch.bool))


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_learns(name, backend):
    if reason := fastproto.backends.obstacle(backend, "cuda"):
        pytest.skip(reason)
    seen, unseen = synthetic_sample(per_class=20)
    options = {"steps": 400, "batch": 1, "way": 5, "shot": 2, "queries": 2, "settings": {"dim": 64}}
    with fastproto.use_backend(backend):
        report = accuracy(unseen, train(seen, name, device="cuda", **options), episodes=40)
    assert (report.backend, report.device[:4]) == (backend, "cuda")
    assert report.accuracy > 0.7


@pytest.mark.parametrize("name", MODELS)
def test_a_step_does_not_synchronise(name):
    data = corpus.synthetic(20, 10)
    stepper = Stepper(
        MODELS[name](corpus.WORDS).cuda(), data.sentences, EpisodeSampler(data.labels), TrainingConfig(batch=1)
    )
    stepper.step()  # it compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = stepper.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
