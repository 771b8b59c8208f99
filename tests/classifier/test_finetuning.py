"""The promises of the manual's "What fit does" about names and fine-tuning, on a tiny encoder."""

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastproto import FewShotClassifier
from fastproto.classifier import fitting
from fastproto.data import example_of
from fastproto.models import PretrainedEncoder
from tests.support.paths import STORED

pytest.importorskip("sentence_transformers")
ENCODER = str(STORED / "classifiers/pretrained/encoder")
NAMES = ["card", "hotel", "music", "parcel"]
TEXTS = [f"{word} {name} {name}" for name in NAMES for word in ("my", "new", "lost", "late")]
LABELS = [name for name in NAMES for _ in range(4)]


def test_a_name_counts_as_one_more_example():
    named = FewShotClassifier("proto", ENCODER).fit(TEXTS, LABELS)
    numbered = FewShotClassifier("proto", ENCODER).fit(TEXTS + NAMES, list(map(NAMES.index, LABELS + NAMES)))
    assert named.summary().uses_names
    query = named.encoded([example_of("where is the box")])
    torch.testing.assert_close(named.prepared().answers(query, 4).logits, numbered.prepared().answers(query, 4).logits)


@pytest.fixture(scope="module")
def tuning():
    """A tuned classifier, its encoder's first weights, and its trained weights just after the last step."""
    after_step = {}

    def remember(optimizer, *_):
        after_step.update({x: x.detach().clone() for x in optimizer.param_groups[0]["params"]})

    with register_optimizer_step_post_hook(remember):
        classifier = FewShotClassifier(encoder=ENCODER, finetune=True).fit(TEXTS, LABELS)
    first = PretrainedEncoder(ENCODER, finetune=True)
    encoder = classifier.prepared().model.encoder
    return classifier, dict(zip(encoder.parameters(), first.parameters(), strict=True)), after_step


def test_each_weight_keeps_four_fifths_of_its_change(tuning):
    _, first, after_step = tuning
    kept = torch.cat([(x - first[x]).flatten() for x in after_step])
    whole = torch.cat([(last - first[x]).flatten() for x, last in after_step.items()])
    assert whole.abs().max() > 1e-4
    torch.testing.assert_close(kept, 0.8 * whole, rtol=0, atol=1e-6)


def test_the_embedding_tables_stay_fixed(tuning):
    classifier, first, _ = tuning
    tables = [x.weight for x in classifier.prepared().model.modules() if isinstance(x, nn.Embedding)]
    assert [torch.equal(table, first[table]) for table in tables] == [True] * 3


def test_the_head_after_tuning_is_the_ridge_unless_there_are_too_many_shots(tuning, monkeypatch):
    assert tuning[0].model_ == "ridge"
    monkeypatch.setattr(fitting, "MOST_SHOTS_FOR_RIDGE", len(TEXTS) - 1)
    assert FewShotClassifier(encoder=ENCODER, finetune=True).fit(TEXTS, LABELS).model_ == "proto"


def test_the_examples_that_calibrate_have_not_been_learnt(monkeypatch):
    """Whatever those examples say, the other rows have the same vectors when they are scored."""
    scored = []

    def score_folds(model, shots, splits, score=fitting.score_folds):
        scored.append((shots.encoded.vectors, *splits))
        return score(model, shots, splits)

    monkeypatch.setattr(fitting, "score_folds", score_folds)
    numbers = list(map(NAMES.index, LABELS))
    FewShotClassifier(encoder=ENCODER, finetune=True).fit(TEXTS, numbers)
    vectors, fold = scored[0]
    monkeypatch.setattr(fitting, "spare_examples", lambda *_: fold)
    others = [f"rain sun {NAMES[row // 4]}" if row in fold.held_out else text for row, text in enumerate(TEXTS)]
    FewShotClassifier(encoder=ENCODER, finetune=True).fit(others, numbers)
    assert len(fold.held_out) == len(NAMES)
    torch.testing.assert_close(scored[1][0][fold.kept], vectors[fold.kept], rtol=0, atol=1e-6)
