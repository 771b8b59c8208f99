"""What Python callers pass as data: lists, arrays, DataFrames and Hugging Face data sets."""

import json

import numpy as np
import pytest
import safetensors

from fastproto import FewShotClassifier
from fastproto.data import example_of
from fastproto.episodes import evaluate, evaluate_classifier, predict, train

pd = pytest.importorskip("pandas")
FRAME = pd.DataFrame({"text": ["lost card", "card lost", "refund now", "now refund"], "label": list("aabb")})
EPISODES = {"way": 2, "shot": 1, "queries": 1}


@pytest.fixture(scope="module")
def checkpoint():
    return train(FRAME, "proto", steps=2, **EPISODES)


@pytest.fixture
def classifier(checkpoint):
    return FewShotClassifier(checkpoint=checkpoint).fit(FRAME.text, FRAME.label)


def test_a_whole_test_set_says_that_the_model_was_trained_on_its_classes(checkpoint):
    classifier = FewShotClassifier(checkpoint=checkpoint).fit(FRAME.text[::2], FRAME.label[::2])
    assert "the model was trained on 2 of these 2 classes" in str(evaluate_classifier(FRAME[1::2], classifier))


@pytest.mark.filterwarnings("ignore:the model was trained on")
def test_tables_serve_as_examples_and_queries(checkpoint, classifier):
    dataset = pytest.importorskip("datasets").Dataset.from_pandas(FRAME)
    for table in (FRAME, dataset):
        assert evaluate(table, checkpoint, way=2, shot=1, queries=1, episodes=1).scored == 2
        assert [row["label"] for row in predict(table, table, checkpoint)] == list("aabb")
    for X in (FRAME[["text"]], dataset, dataset["text"]):
        assert classifier.score(X, dataset["label"]) == 1


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, ""])
@pytest.mark.parametrize("container", [list, pd.Series])
def test_a_missing_value_is_an_error_with_its_position(checkpoint, classifier, container, missing):
    for position in (0, 1):
        values = ["card", "lost"]
        values[position] = missing
        with pytest.raises(ValueError, match=rf"X\[{position}\]"):
            classifier.predict(container(values))
        with pytest.raises(ValueError, match=rf"y\[{position}\] is missing"):
            classifier.partial_fit(["card", "lost"], container(values))


def test_missing_values_among_examples_and_numbers(checkpoint):
    support = [example_of("card", "a"), example_of("lost", None)]
    with pytest.raises(ValueError, match=r"the label of support\[1\] is missing"):
        predict(["card"], support, checkpoint)
    with pytest.raises(ValueError, match=r"queries\[1\] is missing"):
        list(predict(["card", np.nan], FRAME, checkpoint))
    with pytest.raises(ValueError, match=r"X\[1\] holds NaN"):
        FewShotClassifier().fit(pd.DataFrame({"a": [1, pd.NA], "b": [1, 2]}), [0, 1])


def test_no_queries_and_empty_ones(classifier):
    assert classifier.predict([]).shape == (0,)
    assert classifier.predict_proba([]).shape == (0, 2)
    np.testing.assert_array_equal(
        classifier.predict_proba(["", "card"]), [[0.5, 0.5], *classifier.predict_proba(["card"])]
    )


def test_added_labels_are_compared_as_in_files():
    classifier = FewShotClassifier().fit([[0], [1]], ["caf\xe9", "1"]).partial_fit([[0], [1]], ["cafe\u0301 ", "1.0"])
    assert classifier.classes_.tolist() == ["1", "caf\xe9"]


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks():
    checks = pytest.importorskip("sklearn.utils.estimator_checks")
    checks.check_estimator(FewShotClassifier())
    checks.check_dataframe_column_names_consistency("FewShotClassifier", FewShotClassifier())


def test_reordered_columns_are_noticed_after_saving_too(tmp_path):
    X = pd.DataFrame({"width": [0, 5], "height": [5, 0]})
    FewShotClassifier().fit(X, ["tall", "wide"]).save(tmp_path / "saved")
    with pytest.raises(ValueError, match="same order"):
        FewShotClassifier.load(tmp_path / "saved").predict(X[["height", "width"]])


@pytest.mark.parametrize("count", [1000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_a_saved_classifiers_header_does_not_grow(tmp_path, count):
    classes = np.arange(count) % 3
    labels = np.array(["first class", "second class", "third class"])
    FewShotClassifier("proto").fit(np.arange(count)[:, None], labels[classes]).save(tmp_path / "saved")
    with safetensors.safe_open(tmp_path / "saved", "np") as file:
        assert json.loads(file.metadata()["fastproto"]).keys() == {"format", "format_version", "sha256"}
    loaded = FewShotClassifier.load(tmp_path / "saved")
    np.testing.assert_array_equal(loaded.snapshot().contents.labels, labels[classes])
    np.testing.assert_array_equal(loaded.snapshot().contents.encoded[0][:, 0], np.arange(count))
