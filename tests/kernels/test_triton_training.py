"""The commands train and evaluate Proto-HATT on real FewRel with the Triton kernels, as they do with the C++ ones."""

import json

import pytest
import torch

from fastproto.cli import main
from tests.support.backends import running_on

TARGETS = [
    pytest.param("triton-interpreter", marks=pytest.mark.kernels),
    pytest.param("triton-gpu", marks=pytest.mark.gpu),
]
EPISODES = ["--way", "3", "--shot", "2", "--queries", "1", "--quiet"]


def losses_and_report(target, shared, out, capsys):
    with running_on(target) as device:
        options = [*EPISODES, "--device", device]
        training = ["--steps", "3", "--batch", "1", "--val-every", "1", "--out", str(out)]
        assert main(["train", str(shared / "data/fewrel_80x500/dev.txt"), *training, *options]) == 0
        capsys.readouterr()
        evaluation = ["--checkpoint", str(out), "--episodes", "4", "--json"]
        assert main(["evaluate", str(shared / "data/fewrel/val_wiki.json"), *evaluation, *options]) == 0
    losses = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    return losses, json.loads(capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:the model was trained on")
@pytest.mark.parametrize("target", TARGETS)
def test_triton_gives_the_losses_and_accuracy_of_cpp(target, shared, tmp_path, capsys, monkeypatch):
    # The fused C++ layer draws its own dropout mask, so the two agree only without dropout.
    dropout = torch.nn.Dropout
    monkeypatch.setattr(dropout, "__init__", lambda self, p, init=dropout.__init__: init(self, 0.0))
    losses, report = losses_and_report(target, shared, tmp_path / "triton", capsys)
    cpp_losses, cpp_report = losses_and_report("cpp-portable", shared, tmp_path / "cpp", capsys)
    assert (report["backend"], cpp_report["backend"]) == ("triton", "cpp")
    assert len(losses) == 3
    assert losses == pytest.approx(cpp_losses, rel=1e-4)
    assert report["accuracy"] == cpp_report["accuracy"]
    assert report["per_class"] == cpp_report["per_class"]
