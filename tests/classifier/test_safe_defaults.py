"""By default nothing leaks, nothing is lost, and nothing is read in another way than it was fitted."""

import csv
import pickle
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from fastproto import FewShotClassifier
from fastproto.classifier import contents, prepared
from fastproto.cli import main
from fastproto.data import Embedded, synthetic_sample
from fastproto.episodes import CheckpointError, train
from fastproto.models import ProtoNet
from fastproto.models.heads import ridge
from tests.classifier.test_honest_figures import ENCODER, LABELS, TEXTS, rows

pytest.importorskip("sentence_transformers")
WITH_ENCODER = f"--encoder {ENCODER}"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside forms.csv, whose first row is there twice. It gives the status and all that was printed."""
    monkeypatch.chdir(tmp_path)
    columns = {"question": "where is help", "body": [TEXTS[0], *TEXTS], "team": [LABELS[0], *LABELS], "label": "x"}
    pd.DataFrame(columns).to_csv("forms.csv", index=False)

    def run_command(command):
        status = main(command.split())
        printed = capsys.readouterr()
        return printed.out if status == 0 else f"failed: {printed.err}"

    return run_command


FIT = f"fit forms.csv --text-column body --label-column team --out saved {WITH_ENCODER}"
SUPPORT = f"--support forms.csv --support-text-column body --support-label-column team {WITH_ENCODER}"


def column(name, output):
    return [row[name] for row in csv.DictReader(output.splitlines())]


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("flag", ["", "--keep-texts"])
def test_an_answer_gives_the_examples_row_in_its_file_unless_texts_are_kept(run, tmp_path, is_saved, flag):
    flags = f"--exclude-classes hotel --model proto {flag}"
    if is_saved:
        run(f"{FIT} {flags}")
        assert (b"lost music" in (tmp_path / "saved").read_bytes()) == bool(flag)
    output = run("predict forms.csv " + ("--classifier saved" if is_saved else f"{SUPPORT} {flags}"))
    assert column("text", output)[1:] == TEXTS  # the column of the examples
    assert column("example", output)[-6:] == (TEXTS[-6:] if flag else [f"row {n}" for n in range(14, 20)])


def test_captions_are_not_kept_either():
    classifier = FewShotClassifier().fit([Embedded(np.float32([x]), "", "secret.jpg") for x in (0, 1)], [0, 1])
    assert b"secret" not in pickle.dumps(classifier)


def test_tokens_are_saved_only_on_request(tmp_path):
    class Own(ProtoNet):
        def forward(self, *arguments):
            return super().forward(*arguments)

    seen, unseen = synthetic_sample(per_class=4)
    model = train(seen, Own, steps=1, batch=1, way=2, shot=1, queries=1).model
    with pytest.raises(ValueError, match="keep_texts"):
        FewShotClassifier(model).fit(unseen[:4], list("aabb")).save(tmp_path / "saved")


def test_every_command_reads_the_columns_of_the_fit(run):
    run(FIT)
    new = {"question": "where is help", "body": ["card pin", "hotel bed"], "team": ["card", "hotel"], "label": "x"}
    pd.DataFrame(new).to_csv("new.csv", index=False)
    assert '"sentences": 2' in run("evaluate new.csv --classifier saved --json")
    assert '"held_out": 2' in run("fit --val new.csv --out saved --json")
    assert '"examples": 20, "classes": 3' in run("fit new.csv --add --out saved --json")
    classifier = FewShotClassifier.load("saved")
    assert [row["text"] for row in classifier.classify(pd.DataFrame(new))] == new["body"]


def test_a_label_in_another_case_stops_or_follows_the_flag(run, tmp_path):
    run(FIT)
    (tmp_path / "new.csv").write_text("body,team\ncard pin,Card\n")
    for command in ["fit new.csv --add --out saved", "fit --val new.csv --out saved", f"{FIT}2 --val new.csv"]:
        assert "'Card' and the class 'card'" in run(command.replace(f"{ENCODER}2", f"{ENCODER} --overwrite"))
    assert '"sentences": 1' in run("evaluate new.csv --classifier saved --label-case ignore --json")
    assert '"classes": 3' in run("fit new.csv --add --out saved --label-case ignore --json")
    assert '"classes": 4' in run("fit new.csv --add --out saved --label-case keep --json")


@pytest.mark.parametrize("method", ["partial_fit", "calibrate", "score"])
def test_so_does_one_in_y(method):
    classifier = FewShotClassifier().fit([[0], [1]], ["up", "down"])
    with pytest.raises(ValueError, match="'Up' and the class 'up'"):
        getattr(classifier, method)([[2]], ["Up"])
    assert len(classifier.partial_fit([[2]], ["Up"], classes=["Up"]).classes_) == 3


@pytest.mark.parametrize(
    ("fitted", "given"), [(["0", "1"], [0, 1]), ([0, 1], ["0", "1.0"]), (["true", "false"], [True, False])]
)
def test_score_matches_labels_as_files_do(fitted, given):
    assert FewShotClassifier().fit([[0], [1]], fitted).score([[0], [1]], given) == 1


def test_texts_in_a_named_index_are_read_or_refused_but_never_passed_over():
    frame = pd.DataFrame({"text": TEXTS, "label": LABELS, "id": list(map(str, range(18))), "width": 1.0})
    classifier = FewShotClassifier(encoder=ENCODER).fit(frame.set_index("text")[["label"]], LABELS)
    expected = classifier.predict_proba(TEXTS)
    for X in (frame.set_index("text"), frame.set_index("id")[["text"]]):
        np.testing.assert_array_equal(classifier.predict_proba(X), expected)
    with pytest.raises(ValueError, match="texts in its index 'text'"):
        FewShotClassifier().fit(frame.set_index("text")[["width"]], LABELS)


def test_one_long_label_costs_little(tmp_path):
    y = ["x" * 100_000, *"ab" * 500]
    X = np.arange(len(y))[:, None]
    FewShotClassifier("proto").fit(X[1:9], y[1:9]).summary()  # so that no import is counted
    tracemalloc.start()
    try:
        FewShotClassifier("proto").fit(X[1:], y[1:]).partial_fit(X[:1], y[:1]).remove("b").save(tmp_path / "saved")
        assert FewShotClassifier.load(tmp_path / "saved").score(X, y) == FewShotClassifier("proto").fit(X, y).remove(
            "b"
        ).score(X, y)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10_000_000


def test_a_change_to_any_stretch_of_a_file_is_noticed(tmp_path):
    FewShotClassifier("ridge").fit(*rows(3)).save(tmp_path / "saved")
    content = (tmp_path / "saved").read_bytes()
    for place in range(0, len(content), 37):
        (tmp_path / "copy").write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(CheckpointError):
            FewShotClassifier.load(tmp_path / "copy")


def test_opening_fits_nothing_again(tmp_path, monkeypatch):
    X, y = rows(3)
    fitted = FewShotClassifier("ridge").fit(X, y)
    fitted.save(tmp_path / "saved")
    expected = fitted.classify(X), fitted.summary()
    for module, name in [
        (prepared, "score_folds"),
        (prepared, "choose_head"),
        (contents, "near_copies"),
        (ridge, "_solve"),
    ]:
        monkeypatch.setattr(module, name, None)
    loaded = FewShotClassifier.load(tmp_path / "saved")
    assert (loaded.classify(X), loaded.summary()) == expected


@pytest.mark.parametrize("method", ["predict", "predict_proba", "classify"])
def test_a_change_in_the_middle_of_a_call_reaches_only_later_calls(method, monkeypatch):
    X, y = rows(3, classes=range(1, 12))
    expected = getattr(FewShotClassifier().fit(X, y), method)(X)
    classifier = FewShotClassifier().fit(X, y)

    def shots_of(*arguments, **keywords):
        monkeypatch.undo()
        writer = threading.Thread(target=classifier.partial_fit, args=(X[:1] + 50, [0]))
        writer.start()
        writer.join()
        return contents.shots_of(*arguments, **keywords)

    monkeypatch.setattr(prepared, "shots_of", shots_of)
    np.testing.assert_array_equal(getattr(classifier, method)(X), expected)
    assert classifier.predict(X[:1] + 50).tolist() == [0]


def test_changes_from_several_threads_are_all_kept():
    X, y = rows(5)
    classifier = FewShotClassifier().fit(X[:1], y[:1])
    threads = [threading.Thread(target=classifier.partial_fit, args=(X[[i]], y[[i]])) for i in range(1, 60)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert classifier.summary().examples == 60
