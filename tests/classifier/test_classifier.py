import pickle

import numpy as np
import pytest
import torch

from fastproto import FewShotClassifier, group_by_class
from fastproto.data import Embedded, Vocabulary, synthetic_sample
from fastproto.episodes import Checkpoint, CheckpointError, evaluate, predict, train
from fastproto.models import HEADS, MODELS, VectorEncoder
from fastproto.models.batches import select_rows
from fastproto.models.untrained import Untrained
from fastproto.scoring.encoding import encode_examples
from fastproto.scoring.folds import folds
from fastproto.scoring.support_set import SupportSet
from tests.support.paths import STORED

INDUCTIVE_HEADS = [
    name for name, head in HEADS.items() if not any(getattr(head, x, False) for x in ("transductive", "takes_maps"))
]


def blobs(labels=("zebra", "apple", "mango"), sizes=(9, 2, 30), noise=0.2):
    which = np.repeat(np.arange(len(labels)), sizes)
    return np.eye(8)[which] + noise * np.random.default_rng(0).normal(size=(len(which), 8)), np.array(labels)[which]


@pytest.mark.parametrize("model", [None, *INDUCTIVE_HEADS])
@pytest.mark.parametrize("labels", [("zebra", "apple", "mango"), (10, 9, -1)])
def test_probabilities_agree_with_predictions_after_saving_too(model, labels, tmp_path):
    X, y = blobs(labels)
    fitted = FewShotClassifier(model).fit(X, y)
    assert fitted.classes_.tolist() == sorted(labels)
    assert fitted.score(X, y) > 0.95
    fitted.save(tmp_path / "saved")
    probabilities = fitted.predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    for twin in (fitted, FewShotClassifier.load(tmp_path / "saved"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_allclose(twin.predict_proba(X), probabilities)
        assert (twin.classes_[probabilities.argmax(1)] == twin.predict(X)).all()
        assert twin.classes_.dtype == y.dtype
    with pytest.raises(FileExistsError):
        fitted.save(tmp_path / "saved")


def test_a_file_of_format_1_still_opens():
    loaded = FewShotClassifier.load(STORED / "classifiers" / "1.safetensors")
    assert loaded.predict(np.eye(8)[:3]).tolist() == ["zebra", "apple", "mango"]


def test_partial_fit_adds_examples_and_classes():
    X, y = blobs()
    grown = FewShotClassifier().partial_fit(X[:5], y[:5])
    assert set(grown.predict(X)) == {"zebra"}
    assert (grown.predict_proba(X) == 1).all()
    grown.partial_fit(X[5:], y[5:])
    np.testing.assert_allclose(grown.predict_proba(X), FewShotClassifier().fit(X, y).predict_proba(X))


def test_single_shots():
    fitted = FewShotClassifier().fit(*blobs(sizes=1))
    assert fitted.model_ == "proto"
    assert fitted.classes_[fitted.predict_proba(np.eye(8)[:3]).argmax(1)].tolist() == ["zebra", "apple", "mango"]


def test_leave_one_out_picks_the_head_that_the_data_needs():
    """Classes differ along one axis, and noise a hundred times larger runs along four others."""
    rng, y = np.random.default_rng(0), np.arange(200) % 20
    X = np.hstack([np.eye(20)[y], 2 * rng.normal(size=(200, 2))]) + 0.02 * rng.normal(size=(200, 22))
    assert FewShotClassifier().fit(X, y).model_ != "proto"
    classes = torch.tensor([0, 1, 1, 2, 2, 2])
    assert [sorted(classes[held].tolist()) for _, held in folds(classes, 100)] == [[1, 2], [1, 2], [2]]
    assert all(sorted(torch.cat(fold).tolist()) == list(range(6)) for fold in folds(classes, 100))


@pytest.mark.parametrize("name", INDUCTIVE_HEADS)
def test_groups_by_size_equal_one_padded_support(name):
    classes, model = (
        torch.tensor([0] + [1] * 20 + [2] * 3 + [3] * 4)[torch.randperm(28)],
        Untrained(VectorEncoder(6), name),
    )
    x, query = torch.randn(28, 6).double(), torch.randn(9, 6).double()
    grouped, (support, mask, _) = SupportSet(model, (x,), torch.arange(28), classes), group_by_class(x, classes)
    expected = model.head(support, query, mask)
    assert len(grouped.prepared) == 3
    torch.testing.assert_close(grouped.logits((query,)), expected)
    torch.testing.assert_close(grouped.topk((query,), 3), tuple(expected.topk(3)))
    logits = grouped.logits_for((query,), expected.argmax(1))
    rows = grouped.heaviest_shots((query,), expected.argmax(1))
    torch.testing.assert_close(logits, expected.amax(1).float())
    assert torch.equal(classes[rows], expected.argmax(1))


@pytest.mark.parametrize("name", [*MODELS, "subspace", "whitened"])
def test_a_class_with_many_shots_is_copied_once_and_explained_the_same(name, monkeypatch):
    seen, unseen = synthetic_sample(per_class=6)
    model = train(seen, name, steps=1, batch=1, way=3, shot=2, queries=1, settings={"dim": 8}).model
    encoded = encode_examples(model, unseen[:30])
    classes = torch.arange(20) // 9
    query = select_rows(encoded, slice(20, 30))
    with torch.no_grad():
        support = SupportSet(model, encoded, torch.arange(20), classes)
        expected = support.logits_for(query, classes[::2]), support.heaviest_shots(query, classes[::2])
        monkeypatch.setattr("fastproto.scoring.class_rows._MANY_SHOTS", 1)
        assert [len(part.places) for part in support.class_rows.parts(classes[::2])] == [1, 1, 1]
        torch.testing.assert_close(support.logits_for(query, classes[::2]), expected[0])
        assert torch.equal(support.heaviest_shots(query, classes[::2]), expected[1])


@pytest.mark.parametrize("name", MODELS)
def test_on_a_trained_model_the_support_is_encoded_once(name, tmp_path, monkeypatch):
    seen, unseen = synthetic_sample(per_class=6)
    checkpoint = train(seen, name, steps=2, batch=1, way=3, shot=2, queries=1, settings={"dim": 8})
    labels, encode, sizes = [example.label for example in unseen], checkpoint.model.encode, []
    monkeypatch.setattr(checkpoint.model, "encode", lambda x: (sizes.append(len(x.words)), encode(x))[1])
    fitted = FewShotClassifier(checkpoint=checkpoint).fit(unseen[:1], labels[:1]).partial_fit(unseen[1:], labels[1:])
    alone = [fitted.predict([example])[0] for example in unseen[:4]]
    assert sizes == [1, len(unseen) - 1, 1, 1, 1, 1]
    fitted.save(tmp_path / "saved")
    assert FewShotClassifier.load(tmp_path / "saved").predict(unseen[:4]).tolist() == alone


def test_in_scikit_learn():
    pytest.importorskip("sklearn")
    from sklearn.exceptions import NotFittedError
    from sklearn.model_selection import GridSearchCV, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    X, y = blobs(sizes=9, noise=0.05)
    assert cross_val_score(make_pipeline(StandardScaler(), FewShotClassifier()), X, y, cv=3).mean() > 0.9
    search = GridSearchCV(FewShotClassifier(), {"model": ["proto", "subspace"]}, cv=3, scoring="neg_log_loss").fit(X, y)
    assert search.best_score_ > -0.2
    with pytest.raises(NotFittedError):
        FewShotClassifier().predict(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: FewShotClassifier("hatt").fit(X, y), "hatt has to be trained"),
        (lambda X, y: FewShotClassifier(shortlist=2).fit(X, y), "for mlman alone"),
        (lambda X, y: FewShotClassifier().fit(X, y[1:]), "one label for each"),
        (lambda X, y: FewShotClassifier().fit(X * np.nan, y), r"X\[0\] holds NaN"),
        (lambda X, y: FewShotClassifier().fit(["a", " "], [1, 2]), r"X\[1\] must be a text"),
        (
            lambda X, y: FewShotClassifier().fit(X, y).predict(X[:, :3]),
            "X has 3 features, but FewShotClassifier is expecting 8",
        ),
        (lambda X, y: FewShotClassifier().fit(X, y).predict(["a"]), "these are texts"),
        (lambda X, y: FewShotClassifier().fit(X, y).partial_fit(X[:1], [3]), "like the earlier ones"),
    ],
)
def test_faults_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*blobs())


def test_an_attention_head_that_was_never_trained_is_flagged():
    with pytest.warns(UserWarning, match="no record of training"):
        FewShotClassifier(checkpoint=Checkpoint(MODELS["hatt"](VectorEncoder(8)), Vocabulary([]))).fit(*blobs())


def test_a_foreign_file_is_refused():
    with pytest.raises(CheckpointError, match="not a saved FewShotClassifier"):
        FewShotClassifier.load(__file__)


def classes_for(head):
    rng, y = np.random.default_rng(0), np.arange(240) % 20
    if head == "proto":  # every head is perfect, and the first wins a tie
        return np.eye(20)[y] + 0.01 * rng.normal(size=(240, 20)), y
    if head == "subspace":  # each class is a line through the origin, so the means say nothing
        return rng.normal(size=(20, 20))[y] * rng.choice([-1, 1], (240, 1)) * rng.uniform(1, 2, (240, 1)) + 0.3, y
    # All classes share strong noise in more directions than one class's shots can span.
    y = np.arange(240) % 80
    return np.hstack([np.eye(80)[y], 0.8 * rng.normal(size=(240, 6))]) + 0.02 * rng.normal(size=(240, 86)), y


@pytest.mark.parametrize("head", ["proto", "subspace", "whitened"])
def test_leave_one_out_picks_each_head_for_its_own_kind_of_data(head):
    X, y = classes_for(head)
    assert FewShotClassifier().fit(X, y).model_ == head
    examples = [Embedded(x, str(label)) for x, label in zip(X.astype(np.float32), y, strict=True)]
    queries = [examples[0]._replace(vector=examples[0].vector + 9)]
    assert evaluate(queries, support=examples, way="all", shot=240 // len(set(y)), episodes=1).model == head


def test_a_score_of_one_half_lies_midway_between_the_true_and_the_best_wrong_class():
    """Every held-out shot has the logit −4 for its own class, and −102 for the other."""
    support = [
        Embedded(np.float32(x), label) for z in (-1, 1) for x, label in [([0, 0, z, 0], "a"), ([10, 0, 0, z], "b")]
    ]
    queries = [Embedded(np.float32([0, y, 0, 0])) for y in (0, 52.9**0.5, 53.1**0.5, 10)]
    own, just_above, just_below, wrong = (row["score"] for row in predict(queries, support, model="proto"))
    assert own > just_above > 0.5 > just_below > wrong


def test_the_example_is_the_heaviest_shot_and_not_the_nearest():
    """With the identity as its projection, instance attention favours the largest product with the query."""
    model = MODELS["hatt"](VectorEncoder(1), feature_attention=False)
    model.head.project.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    support = [Embedded(np.float32([x]), label, f"at {x}") for x, label in [(0.5, "a"), (2, "a"), (-9, "b"), (-8, "b")]]
    (row,) = predict([Embedded(np.float32([0.5]))], support, model, keep_texts=True)
    assert (row["label"], row["example"]) == ("a", "at 2")
