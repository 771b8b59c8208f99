import pytest
import torch
from safetensors import safe_open

from fastproto import compat
from fastproto.compat.mlman import PublishedMLMAN
from fastproto.compat.proto import PublishedHATT, PublishedProto
from tests.support.backends import GPU, running_on

KINDS = [PublishedProto, PublishedHATT, PublishedMLMAN]


def weights_of(kind):
    """A small state_dict under the authors' names."""
    tables = {"word": (9, 4), "pos1": (12, 2), "pos2": (12, 2)}
    shapes = {f"{p}embedding.{t}_embedding.weight": s for t, s in tables.items() for p in ("", "sentence_encoder.")}
    shapes |= {"sentence_encoder.encoder.conv.weight": (7,), "conv1.weight": (32, 1, 2, 1), "proj.weight": (3,)}
    return kind(shapes).state_dict()


def batch(count):
    ids = {name: torch.randint(9, (count, 6)) for name in ("word", "pos1", "pos2")}
    return {**ids, "mask": (torch.arange(6) < torch.randint(2, 6, (count, 1))).long()}


@pytest.mark.parametrize("name", ["proto_5way_5shot", "hatt_5way_5shot", "hatt_3way_10shot", "mlman_3way_2shot"])
@pytest.mark.parametrize("target", ["cpp-portable", "cpp-avx2", "cpp-avx512", *GPU[:1], "reference"])
def test_it_reproduces_the_published_code(shared, name, target):
    with running_on(target) as device, safe_open(shared / "expected" / f"{name}.safetensors", "pt", device) as file:
        stored, sizes = {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata()
        state, support, query, grads = (
            {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}
            for prefix in ("state.", "support.", "query.", "grad.")
        )
        model = compat.from_state_dict(state)
        logits, predictions, *inconsistency = model(support, query, *(int(sizes[key]) for key in "NKQ"))
        loss = model.loss(logits, stored["label"]) + sum(inconsistency)
        loss.backward()
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert torch.equal(predictions, stored["logits"].argmax(-1).flatten())
    found = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    assert found.keys() == grads.keys()
    for key, actual in {"logits": logits, "loss": loss, **found}.items():
        expected = (grads | stored)[key]
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item() + 1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_file_saved_under_data_parallel(tmp_path, kind, zipped):
    weights = weights_of(kind)
    wrapped = {
        "module." + key.replace("sentence_encoder.", "sentence_encoder.module."): x for key, x in weights.items()
    }
    torch.save({"state_dict": wrapped}, tmp_path / "model.pth.tar", _use_new_zipfile_serialization=zipped)
    model = compat.load(tmp_path / "model.pth.tar")
    assert type(model) is kind
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    logits, predictions, *_ = model(batch(12), batch(6), 3, 2, 1)
    assert logits.shape == ((6, 3) if kind is PublishedMLMAN else (2, 3, 3))
    assert model.accuracy(predictions, logits.argmax(-1)) == 1
    with pytest.raises(ValueError, match="got 12 and 5 for N=3, K=2, Q=1"):
        model(batch(12), batch(5), 3, 2, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_training_it_leaves_the_given_weights_alone(kind):
    weights = weights_of(kind)
    before, model = {key: x.clone() for key, x in weights.items()}, compat.from_state_dict(weights).train()
    model.loss(model(batch(6), batch(3), 3, 2, 1)[0], torch.arange(3)).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert any(not torch.equal(x, before[key]) for key, x in model.state_dict().items())
    torch.testing.assert_close(dict(weights), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_foreign_weights_are_named(kind):
    weights = weights_of(kind)
    with pytest.raises(ValueError, match="extra"):
        compat.from_state_dict({**weights, "extra": torch.ones(1)})
    for key in weights:
        with pytest.raises(ValueError, match=key):
            compat.from_state_dict({name: x for name, x in weights.items() if name != key})


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_file_that_would_run_code_or_is_cut_short(tmp_path):
    path = tmp_path / "model.pth"
    torch.save({"state_dict": Runs(tmp_path / "ran")}, path)
    with pytest.raises(ValueError, match="could run code"):
        compat.load(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="is damaged"):
        compat.load(path)
