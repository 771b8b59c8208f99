"""The benchmarks compute the right things. Nothing here is timed."""

import json

import pytest
import torch

from bench.classes import synthetic
from bench.episodes import heads, means
from bench.fewrel import worker
from bench.fewrel.__main__ import parse
from bench.fewrel.runs import Run
from bench.models import corpus
from bench.models.plain import PLAIN
from fastproto.benchmarks.products import LIBRARIES, products_of
from fastproto.benchmarks.suite import ALL_WORKLOADS
from fastproto.data import synthetic_sample, write_fewrel
from fastproto.diagnostics.accuracy import evaluate
from fastproto.models import MODELS
from fastproto.models.model import cross_entropy
from tests.support.backends import python

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("name", ALL_WORKLOADS)
def test_every_baseline_computes_the_op(name):
    workload = ALL_WORKLOADS[name]
    args = [x.double() if x.is_floating_point() else x for x in workload.make(**workload.shapes["5-way"])]
    expected, grads = evaluate(workload.fused, args)
    for baseline in (workload.plain, *workload.algebra, *workload.compiled):
        torch.testing.assert_close(evaluate(baseline, args, grads)[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", [name for name, workload in ALL_WORKLOADS.items() if workload.with_products])
def test_another_librarys_products_are_used_and_give_the_same(library, name, monkeypatch):
    workload = ALL_WORKLOADS[name]
    (form,) = workload.with_products
    args = workload.make(**workload.shapes["5-way"])
    expected, grads = evaluate(form, args)
    calls = []
    product = LIBRARIES[library]
    monkeypatch.setitem(LIBRARIES, library, lambda a, b: (calls.append(a.shape), product(a, b))[1])
    with products_of(library):
        torch.testing.assert_close(evaluate(form, args, grads)[0], expected, rtol=1e-3, atol=1e-2)
    count = len(calls)
    form(*args)
    assert len(calls) == count >= (1 if name == "class_scores" else 3)  # its backward has no product


@pytest.mark.parametrize("way", ["--no-compile", "--quick"])
def test_table_json_and_plot(tmp_path, way):
    options = ["--ops", "weighted_sqdist", "--sizes", "5-way", "--devices", "cpu", "--visits=1", way]
    done = python(
        "-m", "bench", *options, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png", PYTEST_XDIST_WORKER=None
    )
    assert done.stdout.count("| weighted_sqdist | 5-way |") == 2
    forward, _ = json.loads((tmp_path / "a.json").read_text())
    assert forward["over_plain"] == forward["plain"]["seconds"] / forward["fastproto"]["seconds"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_gpu_fma_loop_counts_its_work():
    pytest.importorskip("triton")
    from fastproto.benchmarks.gpu_fma_loop import fma_loop

    assert fma_loop("cuda" if torch.cuda.is_available() else "cpu", programs=2, rounds=1) == 2 * 2 * 1024 * 32


@pytest.mark.parametrize(("name", "form"), [(name, form) for name, forms in PLAIN.items() for form in forms])
def test_every_plain_model_gives_the_models_loss_and_gradients(name, form):
    model, sentences = MODELS[name](corpus.WORDS, word_dim=4, dim=6).double().eval(), corpus.synthetic(3, 20).sentences
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    support, query = sentences.select(torch.arange(30).view(2, 3, 5)), sentences.select(torch.arange(30, 38).view(2, 4))
    labels, leaves = torch.randint(3, (2, 4)), [p for p in model.parameters() if p.requires_grad]
    logits, more = PLAIN[name][form](model, support, query)
    results = model.loss(support, query, labels), (cross_entropy(logits, labels) + more, logits)
    torch.testing.assert_close(*([*result, *torch.autograd.grad(result[0], leaves)] for result in results))


def test_whole_model_table_json_and_plot(tmp_path):
    options = ["--models", "proto", "--devices", "cpu", "--visits=1", "--no-compile", "--baseline-share=0.001"]
    done = python("-m", "bench.models", *options, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png")
    assert done.stdout.count("| proto |") == 2
    evaluation, training = json.loads((tmp_path / "a.json").read_text())
    assert (evaluation["episodes"], training["episodes"]) == (10_000, 4)
    assert evaluation["plain"]["seconds"] == min(v["seconds"] for k, v in evaluation["forms"].items() if "plain" in k)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_many_class_tables():
    header, *rows = synthetic.search(1, Q=50, N=300)
    assert {len(row) for row in rows} == {len(header)}
    assert {row[-1] for row in rows} == {"100.000%"}
    assert len(list(synthetic.one_query(1, N=300))) == 5
    _, *rows = synthetic.growth(1, sizes=(5, 50), Q=20)
    assert [row[2] for row in rows] == ["100.0"] * 8


def test_the_loops_over_episodes_give_the_accuracy_of_evaluate():
    """`rows` raises where they differ."""
    for header, *rows in (
        means.rows(1, [means.Work(episodes=40, way=5, classes=6, rows_a_class=25)]),
        heads.rows(1, [method._replace(episodes=4) for method in heads.METHODS]),
    ):
        assert {len(row) for row in rows} == {len(header)}


def test_the_fewrel_command_and_its_second_run(tmp_path, monkeypatch):
    seen, unseen = synthetic_sample(per_class=15)
    write_fewrel(tmp_path / "train.json", seen + unseen)
    write_fewrel(tmp_path / "test.json", unseen)
    (tmp_path / "vectors.txt").write_text("the 1 0\nof 0 1\n")
    files = [f"--{x}={tmp_path / name}" for x, name in [("train", "train.json"), ("test", "test.json"), ("out", "out")]]
    options = [
        *files,
        f"--vectors={tmp_path / 'vectors.txt'}",
        "--models=catt",
        "--steps=2",
        "--episodes=4",
        "--jobs=1",
    ]
    printed = python("-m", "bench.fewrel", *options).stdout
    assert printed.count("| ProtoCATT |") == 2
    assert (tmp_path / "out/noise.png").read_bytes().startswith(b"\x89PNG")
    trained_on = json.loads((tmp_path / "out/catt-5shot/checkpoint.json").read_text())["training"]["classes"]
    assert len(trained_on) == 22
    assert set(trained_on) < {example.label for example in seen}

    monkeypatch.setattr("sys.argv", ["", *options])
    monkeypatch.setattr("fastproto.episodes.training.stepper.Stepper.step", None)
    monkeypatch.setattr(worker, "evaluate", None)
    assert f"{100 * worker.complete(Run('catt'), parse())['reports'][10]['accuracy']:.1f} ±" in printed


def test_a_problem_with_two_best_flows_is_not_judged_by_its_gradient():
    cost = torch.tensor([[[0, 1], [1, 0]], [[1, 1], [1, 1]]], dtype=torch.float64)
    masses = torch.tensor([[[1, 2]] * 2, [[3, 2]] * 2], dtype=torch.float64)
    assert ALL_WORKLOADS["emd"].is_decided(cost, *masses).tolist() == [True, False]
