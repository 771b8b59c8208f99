"""`evaluate`, `predict` and `train` on a user's tables and vectors, alone and under torchrun."""

import csv
import io
import itertools
import json

import numpy as np
import pytest
import torch

from fastproto.cli import main
from fastproto.data import Embedded, read_examples
from fastproto.episodes import Checkpoint, evaluate, predict
from tests.support.backends import python
from tests.support.paths import STORED

WORDS = {"007": "卡丢失", "NA": ["날씨", "비", "맑음"], "=sum": ["pay", "bill", "due"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("own"), np.random.default_rng(0)
    for name, size in [("train", 12), ("test", 7)]:
        which = np.arange(8 * size) % 8
        vectors = np.eye(10)[which] + 0.35 * rng.normal(size=(len(which), 10))
        np.savez(folder / f"{name}.npz", embeddings=vectors, labels=[f"c{i}" for i in which])
    rows = [(" ".join(rng.choice(list(words), 4)), label) for label, words in WORDS.items() for _ in range(8)]
    with (folder / "texts.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    assert main(["sample", str(folder)]) == 0
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    capsys.readouterr()
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_every_figure_against_scikit_learn(folder):
    metrics = pytest.importorskip("sklearn.metrics")
    support, queries = read_examples(folder / "train.npz"), read_examples(folder / "test.npz")
    report = evaluate(queries, support=support, model="proto", way="all", shot=12, episodes=2, top_k=3)
    means = np.stack([row.vector for row in support]).reshape(12, 8, 10).mean(0)
    logits, truth = -((np.stack([row.vector for row in queries])[:, None] - means) ** 2).sum(-1), np.arange(56) % 8
    assert report.accuracy == pytest.approx(metrics.accuracy_score(truth, logits.argmax(1)))
    assert report.top_k_accuracy == pytest.approx(metrics.top_k_accuracy_score(truth, logits, k=3))
    assert report.macro_f1 == pytest.approx(metrics.f1_score(truth, logits.argmax(1), average="macro"))
    assert [row["precision"] for row in report.per_class] == pytest.approx(
        metrics.precision_score(truth, logits.argmax(1), average=None)
    )
    confusion = 2 * metrics.confusion_matrix(truth, logits.argmax(1)) * (1 - np.eye(8))
    worst = report.confusions[0]
    assert worst["count"] == confusion.max() == confusion[int(worst["label"][1]), int(worst["predicted"][1])]


def test_the_chosen_head_is_printed_and_several_settings_are_drawn(run, folder):
    code, out, err = run("evaluate --shot 1 5 train.npz --way 3,all --episodes 4 --json --plot a.png --per-class a.csv")
    assert code == 0, err
    assert [(x["way"], x["shot"]) for x in map(json.loads, out.splitlines())] == [(3, 1), (3, 5), (8, 1), (8, 5)]
    assert "chose the head" in err
    assert (folder / "a.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "a.csv").read_text().startswith("label,queries,precision,recall,f1,way,shot,noise\n")


def test_a_smaller_way_scores_the_rows_of_its_classes(run):
    report = json.loads(run("evaluate test.npz --support train.npz --way 3 --episodes 5 --model subspace --json")[1])
    assert sum(row["queries"] for row in report["per_class"]) == 5 * 3 * 7


@pytest.mark.parametrize("name", ["hatt", "hapn"])
def test_heads_train_on_vectors(run, name):
    assert run(f"train train.npz --model {name} --way 4 --steps 3 --out {name} --val test.npz --queries 2")[0] == 0
    for more, expected in [("", name), ("--model subspace", "subspace")]:
        report = json.loads(run(f"evaluate test.npz --checkpoint {name} --shot 2 --episodes 9 --json {more}")[1])
        assert (report["model"], report["encoder"]) == (expected, "vectors")
        assert report["accuracy"] > 0.5


def test_a_checkpoint_of_format_2_still_opens():
    folder = STORED / "checkpoints" / "2" / "hatt"
    logits = Checkpoint.load(folder).model.head(torch.eye(4).view(2, 2, 4), torch.eye(4)[:1])
    torch.testing.assert_close(logits, torch.tensor(json.loads((folder / "logits.json").read_text())))


def test_predict_on_chinese_korean_and_awkward_labels(run, folder):
    assert run("train texts.csv --model proto --way 3 --shot 2 --queries 2 --steps 20 --out cnn")[0] == 0
    (folder / "queries.csv").write_text("id;Text\n1;卡丢失\n2;\n3;날씨 맑음 비\n4;pay bill due\n", encoding="utf-8")
    code, out, err = run("predict queries.csv --support texts.csv --checkpoint cnn --top-k 2 --keep-texts")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert code == 0
    assert [(row["row"], row["label"]) for row in rows] == [("1", "007"), ("2", ""), ("3", "NA"), ("4", "'=sum")]
    assert set(rows[2]["example"].split()) <= set(WORDS["NA"])
    assert 1 >= float(rows[0]["score"]) >= float(rows[0]["score_2"]) >= 0
    assert "line 3: the text is empty" in err


def test_predict_streams_rejects_and_names_the_heaviest_example():
    points = [("left", [-1, 0]), ("left", [-1.2, 0]), ("left", [-0.8, 0]), ("right", [1, 0]), ("right", [1.1, 0.1])]
    support = [Embedded(np.float32(x), label, f"{label} {i}") for i, (label, x) in enumerate(points)]
    endless = itertools.cycle(Embedded(np.float32(x)) for x in ([-1.19, 0], [0, 9]))
    near, far = itertools.islice(predict(endless, support, model="proto", reject_below=0.5), 2)
    assert (near["label"], near["example"], far["label"]) == ("left", "row 2", "none of these")


def test_mlmans_shortlist_is_reported_as_approximate(run):
    assert run("train synthetic_train.json --model mlman --way 2 --shot 1 --queries 1 --steps 1 --out mlman")[0] == 0
    line = "evaluate synthetic_test.json --checkpoint mlman --episodes 2 --shot 1 --queries 1"
    exact, whole, short = (json.loads(run(f"{line} --json {x}")[1]) for x in ("", "--shortlist 5", "--shortlist 2"))
    assert (whole["accuracy"], whole["shortlist_recall"]) == (exact["accuracy"], 1)
    assert short["accuracy"] <= short["shortlist_recall"] < 1
    assert "approximate: a shortlist of 2, with recall" in run(f"{line} --shortlist 2")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate train.npz --model hatt", "hatt has to be trained"),
        ("evaluate train.npz --encoder x", "apply to texts"),
        ("evaluate train.npz texts.csv --way 3 --shot 2", "mix texts with ready-made vectors"),
        ("evaluate texts.csv --support train.npz", "labels that the support set lacks"),
        ("evaluate train.npz --plot b.png", "several values"),
        ("train train.npz --way 3 --model mlman --out x", "need tokens"),
        ("train texts.csv --way 3 --shot 1 --finetune --out x", "--finetune needs --encoder"),
        ("predict test.npz --support train.npz --out texts.csv", "texts.csv exists"),
        ("predict test.npz --support train.npz --reject-below 2", "from 0 to 1"),
    ],
)
def test_errors_are_one_line(run, line, message):
    code, out, err = run(line)
    assert (code, out, err.count("error")) == (1, "", 1)
    assert message in err


@pytest.mark.kernels
def test_two_processes_give_the_figures_of_one(run, folder):
    def torchrun(line):
        words = [folder / word[2:] if word.startswith("./") else word for word in line.split()]
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        return python(*launcher, "-m", "fastproto", *words, "--quiet").stdout

    line = "train ./synthetic_train.json --model proto --way 5 --steps 4 --batch 3 --out"
    assert run(f"{line} one")[0] == 0
    assert torchrun(f"{line} ./two").count("saved") == 1
    one, two = (Checkpoint.load(folder / name) for name in ("one", "two"))
    torch.testing.assert_close(two.model.state_dict(), one.model.state_dict(), rtol=1e-4, atol=1e-5)
    line = "evaluate ./synthetic_test.json --checkpoint ./one --episodes 500 --noise 0.2 --json"
    assert {**json.loads(torchrun(line)), "seconds": 0} == {**json.loads(run(line)[1]), "seconds": 0}
