import json
import sys

import pytest

from fastproto.cli import main
from fastproto.data import read_examples
from fastproto.episodes import Checkpoint, evaluate, train
from fastproto.models import MODELS
from tests.support.backends import python

TRAIN = "train synthetic_train.json --steps 2 --batch 1 --way 3"
EVALUATE = "evaluate synthetic_test.json --checkpoint model --episodes 20"
EVALUATE_WITH = "evaluate synthetic_test.json --episodes 2 --checkpoint"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["sample", "."]) == main(f"{TRAIN} --out model".split()) == 0
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.lengthy
def test_json_is_one_object_and_equals_the_python_call(folder):
    data, model = folder / "synthetic_test.json", folder / "model"
    done = python("-m", "fastproto", "evaluate", data, "--checkpoint", model, "--episodes=20", "--noise=0.3", "--json")
    report = json.loads(done.stdout)
    expected = evaluate(read_examples(data), model, episodes=20, noise=0.3)
    assert (report["accuracy"], report["ci95"]) == (expected.accuracy, expected.ci95)
    assert [report[key] for key in ("episodes", "way", "shot", "backend")] == [20, 5, 5, "cpp"]
    assert "20/20" in done.stderr


def test_the_text_report(run):
    code, out, err = run(f"{EVALUATE} --way 3 --shot 7 --quiet")
    assert (code, err) == (0, "")
    for text in ("95% interval", "3-way 7-shot", "unknown words", "cpp back end"):
        assert text in out


def test_training_options_reach_the_checkpoint(run, folder):
    (folder / "vectors.txt").write_text("the 1 0 0\nbaker 0 1 0\n")
    code, _, err = run(
        "train synthetic_train.json synthetic_test.json --steps 2 --way 3 --out other --model proto --noise 0.2 "
        "--vectors vectors.txt --max-length 9 --exclude-classes synthetic_test.json --val synthetic_test.json"
    )
    assert code == 0
    assert "validation" in err
    assert err.count("warning") == err.count("2,400 of 2,400 texts were cut to the 9 tokens") == 1
    checkpoint = Checkpoint.load(folder / "other")
    assert (checkpoint.model.name, checkpoint.model.settings["max_length"], len(checkpoint.vocabulary)) == (
        "proto",
        9,
        3,
    )
    assert (checkpoint.training["noise"], len(checkpoint.training["classes"])) == (0.2, 30)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_whole_and_ablated(run, folder, name):
    switches = MODELS[name].ablations
    for flags in ("", " ".join(f"--no-{switch.replace('_', '-')}" for switch in switches)):
        assert run(f"{TRAIN} --model {name} --queries 1 --out {name} --overwrite {flags}")[0] == 0
        assert all(Checkpoint.load(folder / name).model.settings[switch] == (not flags) for switch in switches)
        assert json.loads(run(f"{EVALUATE_WITH} {name} --json")[1])["model"] == name


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --out model", "already holds a checkpoint"),
        (f"{TRAIN} --out synthetic_test.json/x", "is not a folder"),
        (f"{TRAIN} --out x --no-word-attention", "hatt has no setting word_attention"),
        ("train synthetic_train.json --out x --steps 0", "steps must be"),
        (f"{TRAIN} --out x --device tpu9", "device 'tpu9' cannot be used"),
        (f"{TRAIN} --out x --vectors absent.txt", "absent.txt: No such file"),
        (f"{TRAIN} --out x --classes \x1b[2J", r"\x1b[2J"),
        (f"{EVALUATE} --way 20", "need 20 classes, and the data has 10"),
        (f"{EVALUATE} --shot 60", "--drop-small-classes"),
        (f"{EVALUATE_WITH} \x1b[2J", r"\x1b[2J is not a checkpoint"),
        ("evaluate model --checkpoint model", "neither a folder for each class nor a seq.in"),
    ],
)
def test_errors_are_one_line(run, line, message):
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize("has_gpu", [False, True])
def test_an_unused_gpu_is_mentioned_once(tmp_path, monkeypatch, capsys, has_gpu):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    main(["evaluate", str(tmp_path / "missing.csv")])
    assert capsys.readouterr().err.count("although there is a GPU; --device cuda uses it\n") == has_gpu


@pytest.mark.parametrize("name", ["Matching", "Backwards", "Complete", "OnAnyEncoder"])
def test_a_users_class(run, name):
    own = f"--model tests.support.own_parts:{name}"
    assert run(f"{TRAIN} {own} --out {name}")[0] == run(f"{TRAIN} {own} --out {name} --resume")[0] == 0
    assert json.loads(run(f"{EVALUATE_WITH} {name} {own} --json")[1])["model"] == name
    code, out, _ = run(
        f"predict synthetic_test.json --support synthetic_test.json --checkpoint {name} {own} --classes "
        + ",".join(sorted({x.label for x in read_examples("synthetic_test.json")})[:2])
    )
    assert (code, out.count("\n")) == (0, 601)
    code, _, err = run(f"{EVALUATE_WITH} {name}")
    assert code == 1
    assert f"is a {name}; name its class with --model package.module:Name" in err


def test_a_class_in_the_current_folder(run, folder, monkeypatch):
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    (folder / "my_heads.py").write_text("from tests.support.own_parts import Manhattan")
    assert run(f"{TRAIN} --model my_heads:Manhattan --out mine")[0] == 0
    for name, message in [("my_heads:Absent", "no attribute 'Absent'"), ("absent:Head", "No module named 'absent'")]:
        assert message in run(f"{TRAIN} --model {name} --out x")[2]


@pytest.mark.parametrize(
    ("flags", "keywords", "in_command", "in_python"),
    [
        ("--learning-rate 0", {"learning_rate": 0}, "error: --learning-rate must", "^learning_rate must"),
        ("--shot 60", {"shot": 60}, "; --drop-small-classes leaves", "; drop_small_classes=True leaves"),
    ],
)
def test_the_library_names_arguments_and_the_command_names_flags(run, flags, keywords, in_command, in_python):
    assert in_command in run(f"{TRAIN} --out x {flags}")[2]
    with pytest.raises(ValueError, match=in_python):
        train(read_examples("synthetic_train.json"), **keywords)
