import pytest
import torch
from torch.nn import functional

from fastproto.data import Example, synthetic_sample
from fastproto.data.tokenizer import example_of
from fastproto.episodes import Checkpoint, evaluate, train
from fastproto.episodes.evaluation.sweep import sweep
from fastproto.models import PretrainedEncoder, ProtoNet
from fastproto.models.encoders.pretrained import DEFAULT_ENCODER

pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.lengthy


@pytest.mark.filterwarnings("ignore:.*cut")
def test_a_relation_is_its_two_markers_and_a_text_is_its_first_and_mean_state():
    encoder = PretrainedEncoder(pooling="entities", max_length=24)
    examples = [
        Example(("Mail", "bob@x", "#", "1", "Rome", "lies", "in", "Italy"), "", (7, 8), (4, 5)),
        Example(("Rome", "in", "Italy"), "", (0, 1), (2, 3)),
        Example(("word",) * 60 + ("Rome", "in", "Italy") + ("word",) * 60, "", (60, 61), (62, 63)),
        example_of("the country of a place"),
    ]
    inputs = encoder.inputs_of(examples)
    for row, entities in enumerate([["@ italy", "# rome"], ["@ rome", "# italy"], ["@ rome", "# italy"]]):
        tokens = encoder.as_read(examples[row]).tokens
        assert [" ".join(tokens[x[row] :][:2]) for x in (inputs.head, inputs.tail)] == entities
    states = encoder.states(inputs)
    relation = torch.cat([states[0, inputs.head[0]], states[0, inputs.tail[0]]])
    text = torch.cat([states[3, 0], states[3, inputs.mask[3]].mean(0)])
    torch.testing.assert_close(encoder(inputs)[[0, 3]], functional.normalize(torch.stack([relation, text])))


def test_it_is_the_default_of_a_new_run_and_a_resumed_one_keeps_its_own(tmp_path):
    seen, _ = synthetic_sample(per_class=2)
    options = {"encoder": DEFAULT_ENCODER, "finetune": True, "way": 2, "shot": 1, "queries": 1, "steps": 1, "batch": 1}
    train(seen, "proto", out=tmp_path / "new", **options)
    encoder = Checkpoint.load(tmp_path / "new").model.encoder
    assert (encoder.pooling, encoder.dim) == ("entities", 768)
    earlier = train(seen, "proto", out=tmp_path / "earlier", pooling="own", **options)
    assert earlier.model.encoder.pooling == "own"
    assert train(seen, "proto", out=tmp_path / "earlier", resume=True, **options).model.encoder.pooling == "own"


def test_a_table_of_settings_runs_each_sentence_through_a_tuned_encoder_once():
    _, unseen = synthetic_sample(per_class=4)
    model = ProtoNet(PretrainedEncoder(finetune=True, pooling="entities")).eval()
    options = {"queries": 2, "episodes": 30}
    reports = list(sweep(unseen, way=[2, 5], shot=[1, 2], noise=[0.0], checkpoint=model, **options))
    assert model.encoder.encoded == len(unseen)
    assert reports[-1].accuracy == evaluate(unseen, model, way=5, shot=2, **options).accuracy
    assert model.encoder.encoded > 2 * len(unseen)  # nothing is kept afterwards
