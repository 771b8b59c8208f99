"""Which back end runs, and what happens when one cannot."""

import threading
from types import SimpleNamespace

import pytest
import torch

import fastproto
from fastproto import backends
from fastproto.backends import BackendError, cpp
from tests.support.backends import python, running_on

pytestmark = pytest.mark.kernels

CALL = "import torch, fastproto; x = torch.ones(1, 3); print(fastproto.weighted_sqdist(x, 3 * x).item())"
WITHOUT_NATIVE = "import sys; sys.modules['fastproto._cpu'] = sys.modules['triton'] = None;"


def test_defaults():
    assert (fastproto.backend_for("cpu"), fastproto.backend_for("meta")) == ("cpp", "torch")
    assert cpp.threaded


def test_use_backend_nests_and_stays_in_its_thread():
    seen = []
    with fastproto.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(fastproto.backend_for()))
        thread.start()
        thread.join()
        with fastproto.use_backend("cpp"):
            seen.append(fastproto.backend_for())
        seen.append(fastproto.backend_for())
    assert [*seen, fastproto.backend_for()] == ["cpp", "cpp", "reference", "cpp"]


def test_backward_runs_where_its_forward_ran():
    x = torch.ones(2, 3, requires_grad=True)
    with running_on("cpp-portable"):
        out = fastproto.masked_avg_pool(x)
        with fastproto.use_backend("reference"):
            out.sum().backward()
    assert x.grad.unique().item() == 0.5


def test_a_forced_back_end_that_cannot_run_raises():
    with pytest.raises(ValueError, match="one of cpp, triton, cuda, torch, reference"), fastproto.use_backend("fast"):
        pass
    with pytest.raises(BackendError, match="cuda back end was forced"), fastproto.use_backend("cuda"):
        fastproto.masked_max_pool(torch.ones(2, 3))
    with pytest.raises(BackendError, match="takes CPU tensors"), fastproto.use_backend("cpp"):
        fastproto.backend_for("cuda")


@pytest.mark.parametrize(
    ("prefix", "env", "message"),
    [
        ("", {"FASTPROTO_BACKEND": "fast"}, "FASTPROTO_BACKEND must be one of"),
        ("", {"FASTPROTO_BACKEND": "triton", "TRITON_INTERPRET": None}, "triton back end was forced"),
        ("", {"FASTPROTO_BACKEND": "cpp", "FASTPROTO_ISA": "sse"}, "FASTPROTO_ISA must be one of"),
        (WITHOUT_NATIVE, {"FASTPROTO_BACKEND": "cpp"}, "extension is not built"),
    ],
)
def test_environment_errors(prefix, env, message):
    assert message in python("-c", prefix + CALL, check=False, **env).stderr


def test_without_native_code_it_warns_once_and_says_why():
    info = "from fastproto.cli import main; main(['info'])"
    done = python("-W", "always", "-c", f"{WITHOUT_NATIVE}{CALL}; {CALL}; {info}")
    assert done.stdout.startswith("12.0\n12.0\n")
    assert done.stderr.count("falls back from cpp") == 1
    for text in ("install GCC or Clang", "pip install triton", "CPU tensors  torch"):
        assert text in done.stdout


def test_the_instruction_set_can_be_capped():
    assert "ready: portable" in python("-m", "fastproto", "info", FASTPROTO_ISA="portable").stdout


def test_importing_and_calling_load_nothing_slow():
    slow = "{'triton', 'torch._dynamo', 'sympy', 'fastproto.models', 'safetensors'}"
    assert python("-c", f"{CALL}; import sys; print({slow} & set(sys.modules))").stdout == "12.0\nset()\n"


@pytest.mark.parametrize(
    ("generation", "message"),
    [((7, 0), "need compute capability 7.5, and Some GPU has 7.0"), ((9, 0), r"cannot build its launcher \(Python.h")],
)
def test_a_gpu_that_triton_cannot_use_gets_one_warning(monkeypatch, generation, message):
    triton = pytest.importorskip("triton")

    def fail_to_compile():
        raise RuntimeError("Python.h: No such file or directory")

    gpu = SimpleNamespace(name="Some GPU", major=generation[0], minor=generation[1])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(backends.cuda, "obstacle", lambda _: "it is not built")
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=fail_to_compile))
    )
    backends.pick.cache_clear()
    try:
        with pytest.warns(UserWarning, match=message) as caught:
            assert [fastproto.backend_for("cuda") for _ in range(2)] == ["torch"] * 2
    finally:
        backends.pick.cache_clear()
    assert len(caught) == 1
