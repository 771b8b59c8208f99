"""A Triton kernel is checked before it is trusted. The interpreter stands in for a card, and the faults are planted."""

import json
import os
import threading
import time
import warnings
from types import SimpleNamespace

import pytest
import torch

import fastproto
from fastproto import backends, reference
from fastproto.backends import BackendError, triton, verdicts
from fastproto.backends.verdicts import PASSED, Variant
from fastproto.diagnostics.accuracy import evaluate, tf32_in_convolutions
from fastproto.diagnostics.cases import BY_TITLE, SPECS
from fastproto.diagnostics.info import describe
from fastproto.ops.core import op, trust
from fastproto.ops.core.trial import Comparison
from tests.support.accuracy import check, label
from tests.support.backends import python, skip_unless_available, speed_up_interpreter

pytestmark = pytest.mark.kernels

CARD = "Triton's interpreter"
POOLING = BY_TITLE["attention_pool"]
VARIANT = Variant("attention_pool", {"D": 3}, ["float32", "float32", None], [], False, False, None)


def start_a_new_process():
    backends.pick.cache_clear()
    for known in trust.BY_OP.values():
        known.passed.clear()
        known.refused.clear()
        known.has_warned = False


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """Makes Triton the default for CPU tensors, as it is for a GPU's. It records the checks, and the other launches."""
    skip_unless_available("triton-interpreter")
    speed_up_interpreter(monkeypatch)
    monkeypatch.delenv("FASTPROTO_CHECK", raising=False)
    monkeypatch.setitem(backends.DEFAULTS, "cpu", "triton")
    monkeypatch.setattr(op, "numbers_at_once", lambda x: 0)  # so that no call is too small for a kernel
    seen = SimpleNamespace(checks=[], launches=[], fault=lambda name, results: None)
    finding = Comparison.finding
    monkeypatch.setattr(Comparison, "finding", lambda x, *rest: (seen.checks.append(x.variant), finding(x, *rest))[1])

    def watch(name):
        launch = getattr(triton, name)

        def watched(*args):
            if threading.current_thread() is threading.main_thread():
                seen.launches.append(name)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # numpy, on lanes that are masked
                result = launch(*args)
            seen.fault(name, args[2] if name == "forward" else result)
            return result

        monkeypatch.setattr(triton, name, watched)

    watch("forward")
    watch("backward")
    start_a_new_process()
    yield seen
    start_a_new_process()


def wrong_in(which, position=0):
    """Only the very last number is wrong, by a thousandth of the largest."""

    def fault(name, results):
        if name == which:
            x = results[position]
            x.view(-1)[-1] += 1e-3 * x.nan_to_num(0, 0, 0).abs().max() if x.is_floating_point() else 1

    return fault


def does_not_compile(name, results):
    raise RuntimeError("PassManager::run failed")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_every_sound_kernel_passes(card, spec, dtype):
    check(spec, spec.make(dtype=dtype))
    assert [variant.needs is None for variant in card.checks] == [True, False]
    assert card.launches == ["forward", "backward"]
    assert {verdict.finding for verdict in verdicts.stored(CARD)} == {PASSED}


@pytest.mark.parametrize(
    ("fault", "message", "launches"),
    [
        (wrong_in("forward"), "attention_pool forward D=19 float32 .* its result is off by", []),
        (wrong_in("backward", 1), "backward D=19 .* its gradient of logits is off by", ["forward"] * 2),
        (does_not_compile, r"cannot be compiled or run \(RuntimeError: PassManager", []),
    ],
)
def test_a_faulty_kernel_warns_once_and_torch_runs_unless_triton_is_forced(card, fault, message, launches):
    card.fault = fault
    with pytest.warns(UserWarning, match=message) as caught:
        check(POOLING, POOLING.make())
        check(POOLING, POOLING.make({"T": 5, "D": 4}))
    assert (len(caught), card.launches) == (1, launches)
    with pytest.raises(BackendError, match=message), fastproto.use_backend("triton"):
        evaluate(POOLING.op, POOLING.make())


@pytest.mark.parametrize("title", ["conv_max_pool", "conv_max_pool:segments", "nearest_prototypes"])
def test_a_wrong_position_is_found(card, title):
    card.fault = lambda name, results: results[1].copy_(results[1].roll(1, -1))
    spec = BY_TITLE[title]
    with pytest.warns(UserWarning, match="its choice of positions is off"):
        spec.op(*spec.make(spec.tiny()))


@pytest.mark.parametrize("title", ["class_scores:logsumexp", "segment_pool:max"])
def test_torch_does_not_read_what_triton_saved(card, title):
    card.fault = wrong_in("backward")
    with pytest.warns(UserWarning, match="backward"):
        check(BY_TITLE[title], BY_TITLE[title].make())
    assert card.launches == ["forward"]


def test_a_launch_that_fails_after_its_check_falls_back_too(card):
    args = POOLING.make()
    POOLING.op(*args)
    card.fault = does_not_compile
    with pytest.warns(UserWarning, match="PassManager"):
        check(POOLING, args)


def test_only_what_is_compiled_in_needs_another_check(card):
    for T in (3, 9):
        POOLING.op(*POOLING.make({"T": T, "D": 4}, batch=(T,)))
    POOLING.op(*POOLING.make({"T": 3, "D": 5}))
    POOLING.op(*POOLING.make({"T": 3, "D": 5}, dtype=torch.float16))
    for allowed in (False, True, False):
        with tf32_in_convolutions(allowed):
            fastproto.conv_max_pool(torch.ones(4, 2), torch.ones(3, 2, 1))
    assert list(map(str, card.checks)) == [
        "attention_pool forward D=4 float32",
        "attention_pool forward D=5 float32",
        "attention_pool forward D=5 float16",
        "conv_max_pool forward E=2 D=3 W=1 float32",
        "conv_max_pool forward E=2 D=3 W=1 float32 TF32",
    ]


def test_a_later_process_checks_nothing_unless_the_source_or_the_file_has_changed(card, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTPROTO_CACHE", str(tmp_path))

    def checks_in_a_new_process():
        start_a_new_process()
        card.checks.clear()
        POOLING.op(*POOLING.make())
        return len(card.checks)

    assert [checks_in_a_new_process(), checks_in_a_new_process()] == [1, 0]
    assert "attention_pool forward D=19 float32: passed" in describe()
    next(tmp_path.rglob("*.json")).write_text('{"variant": [')
    assert [checks_in_a_new_process(), checks_in_a_new_process()] == [1, 0]
    monkeypatch.setattr(verdicts, "_source_digest", lambda: "other kernels")
    assert checks_in_a_new_process() == 1


@pytest.mark.parametrize("cache", ["off", os.devnull])
def test_it_works_without_a_cache(card, monkeypatch, cache):
    monkeypatch.setenv("FASTPROTO_CACHE", cache)
    card.fault = wrong_in("forward")
    with pytest.warns(UserWarning, match="is off by"):
        check(POOLING, POOLING.make())
        check(POOLING, POOLING.make())
    assert len(card.checks) == 1


def test_the_checks_can_be_switched_off(card, monkeypatch):
    monkeypatch.setenv("FASTPROTO_CHECK", "of")
    with pytest.raises(BackendError, match="FASTPROTO_CHECK must be on or off; got 'of'"):
        POOLING.op(*POOLING.make())
    monkeypatch.setenv("FASTPROTO_CHECK", "off")
    evaluate(POOLING.op, POOLING.make())
    assert (card.checks, card.launches) == ([], ["forward", "backward"])


def test_a_lack_of_memory_is_not_held_against_the_kernel(card):
    def fault(name, results):
        raise torch.OutOfMemoryError("out of memory")

    card.fault = fault
    with pytest.warns(UserWarning, match="out of memory"):
        POOLING.op(*POOLING.make())
    assert verdicts.stored(CARD) == []


@pytest.mark.filterwarnings("error")
def test_a_check_neither_changes_nor_feels_the_callers_state(card):
    args = POOLING.make()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        POOLING.op(*args)
    assert torch.equal(state, torch.get_rng_state())
    assert (len(card.checks), card.launches) == (1, ["forward"])


def test_nothing_is_checked_during_capture(card, monkeypatch):
    args = POOLING.make()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="while a graph is captured"):
        patch.setattr(trust, "is_capturing", lambda device: True)
        check(POOLING, args)
    assert (card.checks, card.launches) == ([], [])
    POOLING.op(*args)
    assert (len(card.checks), card.launches) == (1, ["forward"])


@pytest.mark.parametrize("which", ["forward", "backward"])
def test_under_compile_and_vmap(card, which):
    card.fault = wrong_in(which)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=which):
        check(POOLING, POOLING.make(), torch.compile(POOLING.op, fullgraph=True, backend="aot_eager"))
    check(POOLING, POOLING.make({"T": 3, "D": 4}, batch=(2,)), torch.vmap(POOLING.op))
    assert card.launches == (["forward"] * 2 if which == "backward" else [])


def test_a_second_rank_waits_for_the_first_ones_verdict():
    has_started, findings = threading.Event(), []

    def slow_check():
        has_started.set()
        time.sleep(0.3)
        return PASSED

    first = threading.Thread(target=lambda: findings.append(verdicts.settle(CARD, VARIANT, slow_check)))
    first.start()
    has_started.wait()
    assert verdicts.known_finding(CARD, VARIANT) is None
    findings.append(verdicts.settle(CARD, VARIANT, lambda: "it was checked twice"))
    first.join()
    assert findings == [PASSED] * 2


KILLER = """
import os, signal, torch, fastproto
from fastproto.backends import triton
triton.forward = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
fastproto.attention_pool(torch.ones(2, 3), torch.ones(2))
"""


def test_a_check_that_killed_its_process_has_failed_until_it_is_renewed(card):
    assert python("-c", KILLER, check=False, FASTPROTO_BACKEND="triton").returncode == -9
    args = torch.randn(2, 3), torch.randn(2)
    with pytest.warns(UserWarning, match="the process died during its check"):
        torch.testing.assert_close(fastproto.attention_pool(*args), reference.attention_pool(*args))
    assert (card.checks, card.launches) == ([], [])
    assert f"{VARIANT}: {verdicts.KILLED}" in describe()
    assert f"{VARIANT}: passed" in python("-m", "fastproto", "check", "--ops", "attention_pool").stdout
    start_a_new_process()
    fastproto.attention_pool(*args)
    assert (card.checks, card.launches) == ([], ["forward"])


def test_a_job_that_is_cancelled_during_a_check_does_not_blame_the_kernel():
    script = KILLER.replace("lambda *_: os.kill(os.getpid(), signal.SIGKILL)", "cancelling(triton.forward)")
    cancelling = "cancelling = lambda run: lambda *args: (os.kill(os.getpid(), signal.SIGTERM), run(*args))[1]"
    assert python("-c", cancelling + script, check=False, FASTPROTO_BACKEND="triton").returncode == -15
    assert verdicts.stored(CARD) == [(VARIANT, PASSED)]


@pytest.mark.parametrize("change", [{"finding": None}, {"variant": VARIANT._asdict() | {"sizes": 3}}])
def test_a_verdict_with_a_wrong_field_counts_as_none(change):
    verdicts.settle(CARD, VARIANT, lambda: PASSED)
    path = verdicts._path(CARD, VARIANT)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert (verdicts.stored(CARD), verdicts.known_finding(CARD, VARIANT)) == ([], None)


def test_a_variant_survives_json():
    assert Variant(**json.loads(json.dumps(VARIANT._asdict()))) == VARIANT


@pytest.mark.parametrize("spec", SPECS, ids=label)
def test_compute_capability_7_5_runs_what_needs_no_bfloat16_products(card, monkeypatch, spec):
    shortfall = triton.shortfall
    monkeypatch.setenv("FASTPROTO_CHECK", "off")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="T4", major=7, minor=5))
    monkeypatch.setattr(triton, "shortfall", lambda _, needs: shortfall(torch.device("cuda", 0), needs))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        spec.op(*spec.make(spec.tiny()))
    has_products = spec.name.startswith(("nearest", "cross", "multi", "conv", "class", "maxsim"))
    assert card.launches == ([] if has_products else ["forward"])
    assert ["products need compute capability 8.0, and T4" in str(x.message) for x in caught] == [True] * has_products
