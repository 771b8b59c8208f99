"""Features and labels as arrays, feature maps, and examples of any shape."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from fastproto.data import Embedded, read_examples, synthetic_sample
from fastproto.data.lazy_rows import LazyRows
from fastproto.data.reading import as_examples
from fastproto.episodes import evaluate, predict, train
from fastproto.episodes.distinct import distinct_places
from fastproto.models import Head, Model, ProtoHead, VectorEncoder
from fastproto.scoring.encoding import RowEncoder

RNG = np.random.default_rng(0)
Y = RNG.permutation(np.arange(144) % 12)
MAPS = np.float32(np.float16(RNG.normal(size=(12, 1, 16))[Y] + 3 * RNG.normal(size=(144, 4, 16))))
X = np.float32(np.float16(MAPS.mean(1)))
QUICK = {"steps": 2, "batch": 2, "way": 3, "shot": 2, "queries": 2, "val_episodes": 10}


def figures(examples, **options):
    report = evaluate(examples, **{"model": "proto", "episodes": 30, **options})
    return report.accuracy, report.sentences, report.left_out, report.per_class


def embedded(features, labels):
    return list(map(Embedded, features, labels.tolist()))


@pytest.fixture(params=["copied", "read in place"])
def size(request, monkeypatch):
    """Runs a test again as if its arrays were too large to copy."""
    if request.param == "read in place":
        monkeypatch.setattr("fastproto.data.lazy_rows._MOST_BYTES_COPIED", 0)


def test_every_form_of_arrays_gives_the_figures_of_a_list(tmp_path, size):
    np.save(tmp_path / "x.npy", np.float16(X))
    expected = figures(embedded(X, Y))
    assert 0.5 < expected[0] < 0.95
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    for examples in [
        (X, Y),
        [X.tolist(), Y.tolist()],
        (x.clone().requires_grad_(), y.float()),
        (np.load(tmp_path / "x.npy", mmap_mode="r"), Y[:, None]),
        (np.asfortranarray(X, dtype=np.float64), list(y)),
        (X[::-1].astype(">f4")[::-1], Y),
        TensorDataset(x, y),
        Subset(TensorDataset(x.flip(0), y.flip(0)), range(143, -1, -1)),
    ]:
        assert figures(examples) == expected


def test_copies_are_left_out_and_a_support_may_be_arrays(size):
    again = np.concatenate([X, X[:9], X[20:30] + np.float32(1e-4)]), np.concatenate([Y, Y[:9], Y[20:30]])
    accuracy, rows, _, *others = figures((X, Y))
    assert figures(again) == (accuracy, rows, 19, *others)
    support, queries = (X[:100], Y[:100]), (np.float16(X[90:]), Y[90:])
    found = figures(queries, support=support, shot=2)
    assert found == figures(embedded(*queries), support=embedded(*support), shot=2)
    assert found[1:3] == (144, 10)
    assert figures(queries, support=support, shot="all")[1:3] == (44, 10)


@pytest.mark.parametrize(("classes", "rows"), [(40, 12), (3, 600), (2, 2100)])
def test_the_screen_passes_on_every_copy(classes, rows):
    rng = np.random.default_rng(rows)
    labels = np.arange(classes * rows) % classes
    features = np.float32(1000 + rng.normal(size=(len(labels), 96)))
    features[-1] = features[classes - 1] + 0.05 * rng.normal(size=96)
    features[0, 0] = 0
    features[classes] = features[0]
    features[classes, 0] = -0.0
    kept = distinct_places(as_examples((features, labels), "examples")).tolist()
    assert set(range(len(labels))) - set(kept) == {classes, len(labels) - 1}


def test_the_array_is_not_copied_and_no_row_becomes_an_object():
    features = torch.randn(40_000, 64, generator=torch.Generator().manual_seed(0))
    pair = features, np.arange(len(features)) % 400
    model = Model(VectorEncoder(64), ProtoHead())
    (kept,) = RowEncoder(model, model.inputs_of(as_examples(pair, "examples")), rows_asked_for=1).all_rows
    assert (kept.data_ptr(), kept.shape) == (features.data_ptr(), features.shape)
    tracemalloc.start()
    evaluate(pair, model="proto", episodes=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 120 * len(features)


def test_a_large_array_of_halves_is_never_converted_whole(monkeypatch):
    monkeypatch.setattr("fastproto.data.lazy_rows._MOST_BYTES_COPIED", 0)
    model = Model(VectorEncoder(16), ProtoHead())
    inputs = model.inputs_of(as_examples((np.float16(X), Y), "examples"))
    encode = RowEncoder(model, inputs, rows_asked_for=10**6)
    assert isinstance(inputs, LazyRows)
    assert encode.all_rows is None
    assert torch.equal(encode(torch.tensor([[3, 1]])).vectors, torch.from_numpy(X[[[3, 1]]]))


def test_training_on_arrays_is_training_on_a_list(size):
    def run(form):
        sets = [form(np.float16(X[rows]), Y[rows]) for rows in (Y < 6, Y >= 6)]
        return train(sets[0], "hatt", val=sets[1], **QUICK)

    found, expected = run(lambda *pair: pair), run(embedded)
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert found.training["data"] == expected.training["data"]
    assert found.training["history"][0]["val_accuracy"] == expected.training["history"][0]["val_accuracy"]


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ((X, Y[1:]), "one entry for each of 144 rows"),
        ((X, np.eye(12)[Y]), "one entry for each of 144 rows"),
        ((Y, X), r"features of examples must be real numbers of shape \(rows, features\)"),
        ((["a text", "another"], [0, 1]), "must be real numbers"),
        (([[1, 2], [3]], [0, 1]), "the rows differ in length"),
        ((X[:0], Y[:0]), "must be real numbers"),
        ((X[:3], ["a", None, "b"]), "label of row 1 of examples is missing"),
        ((X[:3], np.array([1, 1, np.nan])), "label of row 2 of examples is missing"),
        ((X[:2], [1, 0.5]), "is 0.5, where a class"),
        ((np.float16([[1], [np.inf]]), [0, 1]), "row 1 of examples holds NaN or infinity"),
        ((np.float32([[0], [1e19]]), [0, 1]), "row 1 of examples holds NaN or infinity, or its length is over 1e"),
        ((np.float64([[1e300], [0]]), [0, 1]), "row 0 of examples holds NaN or infinity"),
        (embedded(np.float32([[0], [np.nan]]), Y), "row 1 of examples holds NaN"),
        (TensorDataset(torch.ones(2, 2)), "must hold two tensors"),
        (X, r"pass the pair \(features, labels\)"),
        ((MAPS.reshape(144, 4, 4, 4), Y), "need an encoder of your own"),
        ([Embedded(X[0], "a"), Embedded(MAPS[0], "a")], "differ in shape"),
    ],
)
def test_bad_arrays_are_refused(examples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(examples)


class MeanOfMaps(Head):
    takes_maps = True

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, support, query, support_mask=None):
        assert (support.shape[2:], query.shape[1:]) == ((4, 16), (4, 16))
        return -self.scale * torch.cdist(query.mean(1), support.mean((1, 2)))


def test_a_head_gets_maps_or_their_mean(tmp_path, size):
    np.savez(tmp_path / "maps.npz", embeddings=np.float16(MAPS), labels=Y)
    expected = figures((MAPS.mean(1), Y))[0]
    for examples in [(MAPS, Y), embedded(MAPS, Y), read_examples(tmp_path / "maps.npz")]:
        assert figures(examples)[0] == figures(examples, model=MeanOfMaps())[0] == expected
    trained = train((MAPS, Y), MeanOfMaps, **QUICK)
    assert trained.model.head.scale != 1
    assert figures((MAPS, Y + 100), checkpoint=trained)[0] == figures((MAPS.mean(1), Y + 100))[0]


def test_a_head_of_maps_is_refused_where_there_are_none():
    with pytest.raises(ValueError, match="takes feature maps, and these examples are single vectors"):
        evaluate((X, Y), model=MeanOfMaps())
    with pytest.raises(ValueError, match="takes feature maps, and the encoder cnn gives one vector"):
        train(synthetic_sample(per_class=6)[0], MeanOfMaps, **QUICK)
    with pytest.raises(ValueError, match="takes feature maps, and a classifier keeps one vector"):
        predict(embedded(MAPS, Y), (MAPS, Y), model=MeanOfMaps())


@pytest.mark.parametrize("head", [ProtoHead, MeanOfMaps])
def test_an_own_encoder_takes_any_shape_and_leaves_the_array_alone(head):
    images = MAPS.reshape(144, 4, 4, 4).copy()
    to_maps = nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(2))
    assert figures((images, Y), model=head(), encoder=to_maps)[0] == figures((MAPS.clip(0).mean(1), Y))[0]
    assert images.min() < 0
    model = Model(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Flatten(2)), head())
    before = model.encoder.module[0].weight.clone()
    train((images, Y), model, **QUICK)
    assert not torch.equal(model.encoder.module[0].weight, before)
    x = torch.from_numpy(images)
    assert model(x[:6].view(3, 2, 4, 4, 4), x[6:11]).shape == (5, 3)
