"""What the commands write takes the place of nothing that the user still needs."""

import csv
import json
import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from fastproto.cli import main
from fastproto.data import read_examples
from fastproto.data.outputs import claiming_file, claiming_folder
from fastproto.episodes import Checkpoint, train
from fastproto.episodes.training.stepper import Stepper

TRAIN = "train s.csv --model proto --way 2 --shot 1 --queries 1 --val-every 1 --save-every 2 --out run --quiet"
WITH = "--support s.csv --checkpoint run --quiet"
EVALUATE = f"evaluate s.csv {WITH} --way 2 --episodes 1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside a support set, queries and a checkpoint, and gives its status and its messages."""
    monkeypatch.chdir(tmp_path)
    Path("s.csv").write_text("text,label\nlost my card,card\ncard is gone,card\nrefund it,refund\nmy refund,refund\n")
    Path("q.txt").write_text("lost it\n")
    assert main(f"{TRAIN} --steps 3".split()) == 0
    capsys.readouterr()
    return lambda line: (main(line.split()), capsys.readouterr().err)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def in_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_two_runs_cannot_write_to_one_place(run):
    before = contents()
    with claiming_folder("run"), claiming_file("o.csv", overwrite=False):
        for command in (f"{TRAIN} --overwrite", f"{TRAIN} --resume", f"predict q.txt {WITH} --out o.csv"):
            status, message = in_another_thread(lambda command=command: run(command))
            assert status == 1
            assert "another run is writing" in message
    assert contents() == before


@pytest.mark.lengthy
def test_a_killed_runs_lock_does_not_block(run):
    code = "from fastproto.data.outputs import *\nwith claiming_folder('run'):\n print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(OSError, match="another run is writing"):
            Checkpoint.load("run").save("run", overwrite=True)
        holder.send_signal(signal.SIGKILL)
    assert run(f"{TRAIN} --steps 2 --overwrite")[0] == 0
    assert not list(Path("run").glob(".*"))


@pytest.mark.parametrize(
    "command",
    [
        f"predict q.txt {WITH} --out s.csv",
        f"predict q.txt {WITH} --out run/../q.txt",
        f"predict q.txt {WITH} --out link.csv",
        f"predict q.txt {WITH} --out run/checkpoint.json",
        f"predict q.txt {WITH} --classes labels.csv --out labels.csv",
        f"{EVALUATE} --shot 1 --per-class s.csv",
        "train run/metrics.jsonl --out run",
    ],
)
@pytest.mark.parametrize("overwrite", ["", "--overwrite"])
def test_an_output_is_never_an_input(run, command, overwrite):
    os.link("s.csv", "link.csv")
    Path("labels.csv").write_text("card\n")
    before = contents()
    status, message = run(f"{command} {overwrite}")
    assert (status, contents()) == (1, before)
    assert "would be lost" in message


def test_replacing_keeps_permissions_and_links(run):
    for name in ("o.csv", "plot.png"):
        Path(name).touch()
    Path("link.csv").symlink_to("o.csv")
    for path in (Path("o.csv"), Path("plot.png"), *Path("run").iterdir()):
        path.chmod(0o640)
    assert run(f"predict q.txt {WITH} --out link.csv --overwrite")[0] == 0
    Path("t.csv").write_text("text,label\nlost card,card\na refund,refund\n")
    assert run(f"evaluate t.csv {WITH} --way 2 --queries 1 --episodes 1 --shot 1 2 --plot plot.png --overwrite")[0] == 0
    assert run(f"{TRAIN} --steps 5 --overwrite")[0] == 0
    assert Path("link.csv").is_symlink()
    for path in (Path("o.csv"), Path("plot.png"), *Path("run").iterdir()):
        assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_size > 0) == (0o640, True), path


@pytest.mark.parametrize("failing_step", [1, 4])
def test_a_failed_overwrite_leaves_the_old_run_and_can_be_resumed(run, monkeypatch, failing_step):
    before = contents("run")
    step = Stepper.step
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "step", lambda self: step(self) * (float("nan") if self.done > failing_step else 1))
        assert run(f"{TRAIN} --steps 6 --overwrite")[0] == 1
    assert {path: content for path, content in contents("run").items() if path.parent.name == "run"} == before
    assert Path("run/replacement.partial").exists() == (failing_step == 4)
    assert run(f"{TRAIN} --steps 6 {'--resume' if failing_step == 4 else '--overwrite'}")[0] == 0
    assert run(f"{TRAIN.replace('out run', 'out unbroken')} --steps 6")[0] == 0
    assert {x.name: y for x, y in contents("run").items()} == {x.name: y for x, y in contents("unbroken").items()}


def test_a_run_that_fails_at_once_leaves_no_folder(run):
    with pytest.raises(ValueError, match="classes"):
        train(read_examples("s.csv"), way=3, out="new/run")
    assert not Path("new").exists()


def test_sample_replaces_only_its_own_files(run):
    assert run("sample d")[0] == run("sample d")[0] == 0
    Path("d/synthetic_test.json").write_text("mine")
    assert run("sample d")[0] == 1
    assert Path("d/synthetic_test.json").read_text() == "mine"


def test_texts_come_out_as_they_went_in(run):
    texts = ["hi\r=1+1", " cafe\u0301 \n", "a\u2028b", "\r@sum"]
    Path("q.json").write_text(json.dumps(texts))
    for name in ("o.csv", "o.tsv", "o.jsonl"):
        assert run(f"predict q.json {WITH} --out {name}")[0] == 0
    assert [json.loads(line)["text"] for line in Path("o.jsonl").read_text().splitlines()] == texts
    for name, separator in [("o.csv", ","), ("o.tsv", "\t")]:
        with open(name, newline="") as file:
            assert [row["text"] for row in csv.DictReader(file, delimiter=separator)] == [*texts[:3], "'\r@sum"]


def test_a_repeated_option_is_an_error(run, capsys):
    with pytest.raises(SystemExit):
        main(f"predict q.txt {WITH} --checkpoint other".split())
    assert "--checkpoint: may be given only once" in capsys.readouterr().err


def test_an_option_for_one_file_does_not_misread_the_other(run):
    def predicted(options):
        status, message = run(f"predict q.csv {WITH} --out o.json --overwrite {options}")
        return json.loads(Path("o.json").read_text()) if status == 0 else message

    Path("q.csv").write_text("7~lost my card\n8~refund it\n")
    flags = "--separator ~ --no-header --text-column 2"
    assert "unless --support-text-column is given" in predicted(flags)
    rows = predicted(f"{flags} --support-text-column text")
    assert [(row["text"], row["label"]) for row in rows] == [("lost my card", "card"), ("refund it", "refund")]
