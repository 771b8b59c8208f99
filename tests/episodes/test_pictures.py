"""What the pictures of `evaluate` write on their axes."""

import json

import numpy as np
import pytest

from fastproto.cli import main
from fastproto.data import synthetic_sample, write_fewrel
from fastproto.episodes import evaluate, plot_confusion, train
from fastproto.episodes.evaluation import pictures

pytest.importorskip("matplotlib")

DATA = np.random.default_rng(0).normal(size=(100, 4)), np.arange(100) % 5


@pytest.fixture
def ticks(monkeypatch):
    """Gives the places and the texts of the ticks along the bottom of the last picture."""
    figures = []
    monkeypatch.setattr(pictures, "_save", lambda figure, _: figures.append(figure))
    return lambda: {tick.get_position()[0]: tick.get_text() for tick in figures[-1].axes[0].get_xticklabels()}


@pytest.mark.parametrize(
    ("shots", "expected"),
    [([10, 1, 2, 5], {1: "1", 2: "2", 5: "5", 10: "10"}), ([range(1, 4), 5], {0: "1..3", 1: "5"})],
)
def test_a_plot_has_its_ticks_at_the_data(shots, expected, ticks):
    pictures.plot([evaluate(DATA, model="proto", shot=shot, episodes=2) for shot in shots], "a.png")
    assert ticks() == expected


def test_what_counts_as_the_name_in_a_description(ticks):
    report = evaluate(DATA, model="proto", episodes=2)
    plot_confusion(report, "a.png", {0: "crosses: " + "long " * 20, "1": "a\nshort one", 2: "long " * 20, 3: "3: same"})
    assert list(ticks().values()) == ["0: crosses", "1: a short one", "2", "3", "4"]


def test_the_confusion_picture_names_the_relations(tmp_path, monkeypatch, ticks):
    monkeypatch.chdir(tmp_path)
    seen, unseen = synthetic_sample(per_class=10)
    write_fewrel("val.json", unseen)
    names = {label: [f"name {i}", "what it means"] for i, label in enumerate(sorted({x.label for x in unseen}))}
    (tmp_path / "names.json").write_text(json.dumps(names))
    train(seen, "proto", steps=1, batch=1, way=3, settings={"dim": 8}, out="run")
    line = "evaluate val.json --checkpoint run --descriptions names.json --episodes 5 --na-rate 0.2 --confusion a.png"
    assert main(line.split()) == 0
    assert list(ticks().values()) == [*(f"{label}: {name}" for label, (name, _) in names.items()), "none of the above"]
