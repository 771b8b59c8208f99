import json

import pytest
import torch

from fastproto.cli import main
from fastproto.data import synthetic_sample, write_fewrel
from fastproto.episodes import Checkpoint, train
from fastproto.models import NearestHead

# The query is at 1. Class 0 has shots at 0, 4 and 2, and class 1 at 5 alone; class 2 has none.
SUPPORT = torch.tensor([[0.0, 4, 2], [torch.nan, 5, torch.nan], [7, 7, 7]]).unsqueeze(-1)
MASK = torch.tensor([[1, 1, 1], [0, 1, 0], [0, 0, 0]])
SOFT = torch.tensor([-1.0, -9, -1])


@pytest.mark.parametrize(
    ("head", "logit", "weights"),
    [
        (NearestHead(), -1, [1, 0, 0]),
        (NearestHead("sqdist", "topk", 2), -2, [0.5, 0, 0.5]),
        (NearestHead("sqdist", "logsumexp"), SOFT.logsumexp(0).item(), SOFT.softmax(0).tolist()),
    ],
)
def test_known_logits_and_attention(head, logit, weights):
    classes = head.prepare(SUPPORT, MASK)
    query = torch.ones(1, 1)
    assert classes(query)[0].tolist() == pytest.approx([logit, -16, -torch.inf])
    torch.testing.assert_close(classes.attention(query)[0], torch.tensor([weights, [0.0, 1, 0], [0, 0, 0]]))
    assert classes.topk(query, 2)[1].tolist() == [[0, 1]]


def test_wrong_settings_are_refused_at_once():
    with pytest.raises(ValueError, match="NearestHead: metric must be one of dot, cosine, sqdist"):
        NearestHead("euclidean")


def test_its_settings_survive_a_checkpoint(tmp_path):
    seen, _ = synthetic_sample(per_class=12)
    train(seen, NearestHead("cosine", "topk", 2, scale=10), out=tmp_path, steps=2, way=3, batch=1)
    head = Checkpoint.load(tmp_path).model.head
    assert (head.metric, head.reduce, head.k, head.scale) == ("cosine", "topk", 2, 10)


def test_the_commands_train_and_evaluate_it(tmp_path, capsys):
    seen, unseen = synthetic_sample(per_class=20)
    write_fewrel(tmp_path / "seen.json", seen)
    write_fewrel(tmp_path / "unseen.json", unseen)
    assert (
        main(f"train {tmp_path}/seen.json --model nearest --steps 60 --way 10 --batch 1 --out {tmp_path}/a".split())
        == 0
    )
    capsys.readouterr()
    assert main(f"evaluate {tmp_path}/unseen.json --checkpoint {tmp_path}/a --episodes 100 --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] > 0.4
    assert isinstance(Checkpoint.load(tmp_path / "a").model.head, NearestHead)
