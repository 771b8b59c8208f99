"""The studies beside the main FewRel table, on synthetic sentences."""

import json
import re

import pytest
import torch

from bench.fewrel import gaps, initialisation, lead, pretrained
from fastproto.data import synthetic_sample, write_fewrel
from fastproto.models import MLMAN

pytestmark = pytest.mark.kernels


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    seen, unseen = synthetic_sample(per_class=10)
    write_fewrel("train.json", seen)
    write_fewrel("test.json", unseen)
    (tmp_path / "vectors.txt").write_text("the 1 0\nof 0 1\n")
    (tmp_path / "names.json").write_text(json.dumps({x.label: x.label.replace("-", " a ") for x in seen + unseen}))

    def run(study, *flags):
        files = [f"--train={tmp_path / 'train.json'}", f"--test={tmp_path / 'test.json'}", "--out=out"]
        monkeypatch.setattr("sys.argv", ["", *files, "--episodes=2", *flags])
        study.main()
        return capsys.readouterr().out

    return run


def test_the_lead_is_the_difference_of_the_two_curves(run, tmp_path):
    printed = run(lead, f"--vectors={tmp_path / 'vectors.txt'}", "--steps=2")
    rows = [list(map(float, line.split("|")[1:-1])) for line in printed.splitlines()[2:]]
    assert [queries for queries, *_ in rows] == [20, 40]
    assert all(gap == pytest.approx(mlman - proto) for _, proto, mlman, gap in rows)
    assert (tmp_path / "out/lead.png").read_bytes().startswith(b"\x89PNG")


def test_the_published_initialisation_of_mlman_keeps_the_words_and_none_of_ours():
    model = MLMAN(10)
    words = model.encoder.words.weight.clone()
    initialisation.initialise_as_published(model)
    assert torch.equal(model.encoder.words.weight, words)
    assert model.encoder.conv.weight.abs().max() <= (3 * 60) ** -0.5
    assert model.encoder.positions[0].weight.std().item() == pytest.approx(1, abs=0.2)
    assert model.compare[2].weight.abs().max() <= (6 / 101) ** 0.5
    forward_bias = model.lstm.bias_ih_l0 + model.lstm.bias_hh_l0
    assert forward_bias.tolist() == [0] * 100 + [2] * 100 + [0] * 200
    assert model.lstm.bias_ih_l0_reverse.abs().max() <= 0.1


def test_each_model_is_trained_from_each_seed_and_compared_with_protonet(run, tmp_path):
    printed = run(gaps, f"--vectors={tmp_path / 'vectors.txt'}", "--steps=1", "--seeds=2", "--models=catt")
    assert re.search(r"over ProtoNet.*\| ProtoCATT +\| +2 \|", printed, re.DOTALL)
    records = [json.loads(path.read_text())["training"] for path in tmp_path.glob("out/*/checkpoint.json")]
    assert sorted(record["seed"] for record in records) == [0, 0, 1, 1]


def test_an_ablation_is_compared_with_its_whole_model_in_the_setting_asked_for(run, tmp_path):
    flags = "--steps=1", "--seeds=1", "--models=hatt", "--ablations", "--shot=2", "--noise=0.5"
    printed = run(gaps, f"--vectors={tmp_path / 'vectors.txt'}", *flags)
    assert re.search(r"over Proto-HATT.*without instance attention.*without feature attention", printed, re.DOTALL)
    assert "5-way 2-shot, 50% noise" in printed
    assert (tmp_path / "out/hatt-2shot-noise50-no-feature-attention/checkpoint.json").exists()


def test_a_tuned_encoder_is_tested_in_every_setting(run):
    pytest.importorskip("sentence_transformers")
    printed = run(pretrained, "--descriptions=names.json", "--other-domain=test.json", "--steps=1", "--way=3")
    assert printed.count("±") == 10
    assert "| 50% none of the above" in printed and "| test.json" in printed
