"""Descriptions, none of the above, and files of episodes."""

import json

import numpy as np
import pytest
import torch

from fastproto.cli import main
from fastproto.data import DataError, Embedded, synthetic_sample, write_fewrel
from fastproto.data.episode_file import read_episodes
from fastproto.episodes import EpisodeSampler, evaluate, predict_episodes, save_episodes, train
from fastproto.episodes.forms import NO_CLASS
from fastproto.episodes.none_of_the_above import LABEL, ranking_loss

SEEN, UNSEEN = synthetic_sample(per_class=20)
LABELS = [example.label for example in UNSEEN]
# A sentence of its own class describes each class well, and the CNN knows its words.
DESCRIPTIONS = {example.label: " ".join(example.tokens[example.head[0] : example.tail[1]]) for example in SEEN + UNSEEN}
QUICK = {"way": 5, "queries": 2, "batch": 1, "steps": 2, "settings": {"dim": 16}}


@pytest.fixture(scope="module")
def trained():
    return train(SEEN, "proto", way=10, shot=1, batch=1, steps=150, descriptions=DESCRIPTIONS, settings={"dim": 64})


def test_descriptions_and_outsiders_are_added_to_the_same_episodes():
    plain = EpisodeSampler(LABELS, 4, 2, 3, noise=0.3).sample(300)
    sampler = EpisodeSampler(LABELS, 4, 2, 3, noise=0.3, described=True, na_rate=0.25)
    (support, query, labels), classes = sampler.sample_with_classes(300)
    assert support[..., :2].equal(plain.support) and query[:, :12].equal(plain.query)
    assert support[..., 2].equal(len(LABELS) + classes)
    assert labels[0, 12:].tolist() == [NO_CLASS] * 4
    class_of_row = torch.tensor([sampler.classes.index(label) for label in LABELS])
    assert not (class_of_row[query[:, 12:], None] == classes[:, None]).any()
    assert sampler.split(torch.tensor(next(iter(sampler)))).support.equal(support[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shot": 0}, "0 with descriptions"),
        ({"na_rate": 5}, "na_rate must be a share"),
        ({"na_rate": 0.5, "way": 10}, "none of the above comes from classes outside"),
        ({"na_threshold": -1.0}, "needs na_rate"),
        ({"na_rate": 0.5, "support": UNSEEN}, "does not go with support"),
        ({"descriptions": {LABELS[0]: "a text"}}, "no text for 9 of the 10 classes"),
    ],
)
def test_bad_settings_are_named(trained, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(UNSEEN, trained, episodes=2, **options)


def test_descriptions_classify_alone_and_help_one_shot(trained):
    def accuracy(shot, descriptions, **options):
        return evaluate(UNSEEN, trained, shot=shot, episodes=200, descriptions=descriptions, **options).accuracy

    classes = sorted(set(LABELS))
    swapped = {label: DESCRIPTIONS[other] for label, other in zip(classes, np.roll(classes, 1), strict=True)}
    assert accuracy(0, DESCRIPTIONS) > 0.45 > accuracy(0, swapped)
    assert accuracy(0, DESCRIPTIONS, support=UNSEEN[::2]) > 0.45
    assert accuracy(1, DESCRIPTIONS) > accuracy(1, None)


@pytest.mark.parametrize("model", ["catt", "hatt", "hapn", "mlman", "nearest"])
@pytest.mark.parametrize("shot", [0, 2])
def test_every_model_trains_with_both(model, shot):
    options = {"descriptions": DESCRIPTIONS, "na_rate": 0.2, "shot": shot}
    checkpoint = train(SEEN, model, val=UNSEEN, val_episodes=2, **QUICK, **options)
    report = evaluate(UNSEEN, checkpoint, episodes=3, queries=4, **options)
    assert np.isfinite(checkpoint.training["history"][0]["loss"])
    assert (report.shot, report.descriptions, report.na_rate, report.sentences) == (shot, True, 0.2, len(UNSEEN))
    assert next(row for row in report.per_class if row["label"] == LABEL)["queries"] == 3 * 5


def test_other_descriptions_do_not_resume(tmp_path):
    train(SEEN, "proto", out=tmp_path, descriptions=DESCRIPTIONS, **QUICK)
    with pytest.raises(ValueError, match="trained on other data"):
        train(SEEN, "proto", out=tmp_path, resume=True, descriptions=dict.fromkeys(DESCRIPTIONS, "the boat"), **QUICK)


def test_far_queries_are_none_of_the_above():
    rng = np.random.default_rng(0)
    examples = [Embedded((np.eye(8)[i % 8] + 0.02 * rng.normal(size=8)).astype("f"), f"c{i % 8}") for i in range(160)]

    def report(**options):
        return evaluate(examples, model="proto", episodes=40, na_rate=0.5, **options)

    assert (report().accuracy, report().na_rate) == (1, 0.5)
    assert report(na_threshold=-1.0).accuracy == 1
    assert report(na_threshold=-9.0).accuracy == report(na_threshold=1.0).accuracy == 0.5


def test_the_ranking_loss_is_added_in_training():
    logits = torch.tensor([[[3.0, 0.0], [0.0, 2.0], [1.0, -1.0]]])
    assert ranking_loss(logits, torch.tensor([[0, 1, NO_CLASS]]), 1).item() == pytest.approx(
        np.log1p(np.exp([-2, -1])).mean()
    )
    losses = [train(SEEN, "proto", **QUICK | {"steps": 1}, na_rate=x).training["history"][0]["loss"] for x in (0, 0.3)]
    assert losses[1] > losses[0] + 0.1


@pytest.mark.parametrize("options", [{}, {"na_rate": 0.5, "descriptions": DESCRIPTIONS}])
def test_saved_episodes_get_the_accuracy_of_evaluate(trained, tmp_path, options):
    setting = {"shot": 2, "queries": 2, "episodes": 30, "seed": 3, "noise": 0.2}
    save_episodes(tmp_path / "episodes.json", UNSEEN, **setting, na_rate=options.get("na_rate", 0))
    entries = json.loads((tmp_path / "episodes.json").read_text())
    answers = predict_episodes(tmp_path / "episodes.json", trained, **options)
    right = [entry["answer"] == answer for entry, answer in zip(entries, answers, strict=True)]
    assert np.mean(right) == pytest.approx(evaluate(UNSEEN, trained, **setting, **options).accuracy, abs=0.004)
    assert answers.count(-1) == pytest.approx(len(answers) * options.get("na_rate", 0), abs=1)
    assert entries[0]["meta_test"].keys() == {"tokens", "h", "t"}


def test_a_file_that_could_not_be_read_back_is_refused(tmp_path):
    with pytest.raises(ValueError, match="lower episodes"):
        save_episodes(tmp_path / "episodes.json", UNSEEN, way=10)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda entry: entry.pop("meta_test"), "object with meta_train and meta_test"),
        (lambda entry: entry["meta_train"][1].pop(), "5 classes of 2 sentences each"),
        (lambda entry: entry["meta_test"].pop("tokens"), "tokens must be a list"),
        (lambda entry: entry.update(answer=5), "answer must be"),
        (lambda entry: entry["relation"].pop(), "relation must name its 5 classes"),
    ],
)
def test_a_bad_episode_is_named(trained, tmp_path, damage, message):
    path = tmp_path / "episodes.json"
    save_episodes(path, UNSEEN, shot=2, queries=1, episodes=1)
    entries = json.loads(path.read_text())
    damage(entries[2])
    path.write_text(json.dumps(entries))
    with pytest.raises(DataError, match=f"episode 3: .*{message}"):
        predict_episodes(path, trained)


def test_the_standard_table_has_each_setting(trained, tmp_path, capsys):
    trained.save(tmp_path / "run")
    write_fewrel(tmp_path / "val.json", UNSEEN)
    assert main(f"evaluate {tmp_path}/val.json --checkpoint {tmp_path}/run --episodes 5 --table".split()) == 0
    heading, _, row = ([x.strip() for x in line.split("|")[2:-1]] for line in capsys.readouterr().out.splitlines())
    assert heading == ["5-way 1-shot", "5-way 5-shot", "10-way 1-shot", "10-way 5-shot"]
    assert row[2].startswith(f"{100 * evaluate(UNSEEN, trained, way=10, shot=1, episodes=5).accuracy:.2f} ±")


def test_the_confusion_matrix_has_the_recalls_and_keeps_the_most_confused(trained):
    report = evaluate(UNSEEN, trained, shot=1, episodes=100)
    tally, labels = report.all_counts()
    _, shares = tally.matrix(40)
    assert shares.diagonal() == pytest.approx([row["recall"] for row in report.per_class])
    assert shares.sum(1) == pytest.approx(1)
    classes, part = tally.matrix(4)
    assert part == pytest.approx(shares[np.ix_(classes, classes)])
    assert report.confusions[0]["label"] in [labels[number] for number in classes]


def test_a_comment_above_the_episodes_is_named_by_its_line(tmp_path):
    (tmp_path / "episodes.json").write_text('// exported\n[{"meta_train": [], "meta_test": {}}]')
    with pytest.raises(DataError, match=r"line 1.*not valid JSON"):
        read_episodes(tmp_path / "episodes.json")
