"""Users' own heads, encoders, models, optimisers and schedules, through training, evaluation and checkpoints."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

from fastproto import FewShotClassifier, group_by_class
from fastproto.data import Embedded, Vocabulary, synthetic_sample
from fastproto.episodes import Checkpoint, CheckpointError, EpisodeSampler, evaluate, predict, train
from fastproto.models import (
    HEADS,
    MODELS,
    CNNEncoder,
    HATTHead,
    Head,
    Model,
    PreparedClasses,
    ProtoHATT,
    ProtoHead,
    ProtoNet,
    SubspaceHead,
    VectorEncoder,
    WhitenedHead,
    register,
)
from fastproto.models.batches import select_rows
from fastproto.models.encoders.base import ENCODERS
from tests.episodes.test_resume import crash, stop_at
from tests.support.backends import python
from tests.support.own_parts import Backwards, Complete, Farthest, Hashed, Manhattan, Matching

SEEN, UNSEEN = synthetic_sample(per_class=8)
WORDS = Vocabulary.from_examples(SEEN)
POINTS = np.eye(6)[np.arange(60) % 6] + 0.4 * np.random.default_rng(0).normal(size=(60, 6))
VECTORS = [Embedded(x, str(i % 6)) for i, x in enumerate(POINTS.astype(np.float32))]
OTHER_VECTORS = [row._replace(vector=-row.vector) for row in VECTORS]
EPISODE = {"way": 3, "shot": 3, "queries": 2}
QUICK = {"steps": 9, "batch": 2, **EPISODE}


def with_head(model, head):
    model.head = head
    return model


def perceptron():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 4))


OWN = {
    "module and head": lambda: Model(perceptron(), Matching(4)),
    "module under HATTHead": lambda: Model(perceptron(), HATTHead(4, 3)),
    "whitened own head": lambda: Model(perceptron(), WhitenedHead(Matching(4))),
    "text encoder": lambda: Model(Hashed(), ProtoHead()),
    "text encoder under ProtoHATT": lambda: ProtoHATT(Hashed(), shots=3),
    "head on the CNN": lambda: Model(CNNEncoder(WORDS, dim=8), Manhattan()),
    "head that overrides forward": lambda: Model(CNNEncoder(WORDS, dim=8), Farthest()),
    "model that overrides forward": lambda: Backwards(WORDS, dim=8),
    "swapped head": lambda: with_head(ProtoHATT(WORDS, dim=8), Manhattan()),
}


def data_for(model):
    return (VECTORS, OTHER_VECTORS) if model.encoder.reads_vectors else (SEEN, UNSEEN)


@pytest.fixture(params=OWN)
def new(request):
    return OWN[request.param]


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_evaluation_counts_what_forward_gives(new):
    model = new()
    _, examples = data_for(model)
    report = evaluate(examples, model, episodes=30, **EPISODE)
    assert all(module.training for module in model.modules())
    inputs, hits = model.eval().encoder.tokenize(examples), []
    for support, query, labels in zip(*EpisodeSampler([x.label for x in examples], **EPISODE).sample(30), strict=True):
        hits.append(model(select_rows(inputs, support), select_rows(inputs, query)).argmax(-1) == labels)
    assert report.accuracy == pytest.approx(torch.cat(hits).double().mean().item())
    assert evaluate(examples, model=model, episodes=30, **EPISODE).accuracy == report.accuracy


@torch.no_grad()
def test_prediction_gives_what_forward_gives_for_uneven_classes(new, tmp_path):
    model = new().eval()
    _, examples = data_for(model)
    first = examples[0].label
    support = [x for i, x in enumerate(examples) if x.label == first or i % 7 == 1]
    queries, labels = examples[::3], [x.label for x in support]
    rows, mask, classes = group_by_class(torch.arange(len(support)).unsqueeze(1), labels)
    inputs = select_rows(model.encoder.tokenize(support), rows.squeeze(-1))
    expected = [classes[i] for i in model(inputs, model.encoder.tokenize(queries), mask).argmax(-1)]
    assert [row["label"] for row in predict(queries, support, model, top_k=2)] == expected
    fitted = FewShotClassifier(model, keep_texts=True).fit(support[:3], labels[:3]).partial_fit(support[3:], labels[3:])
    fitted.save(tmp_path / "saved")
    for twin in (fitted, FewShotClassifier.load(tmp_path / "saved", model=new()), pickle.loads(pickle.dumps(fitted))):
        assert twin.model_ == model.name
        assert twin.predict(queries).tolist() == expected
        np.testing.assert_allclose(twin.predict_proba(queries), fitted.predict_proba(queries))


def test_it_trains_resumes_and_loads_as_itself_or_says_what_to_pass(new, tmp_path, monkeypatch):
    def seeded():
        torch.manual_seed(1)
        return new()

    model = seeded()
    examples, val = data_for(model)
    options = {**QUICK, "val": val, "val_every": 3, "val_episodes": 2, "save_every": 4, "keep": "best"}
    assert train(examples, model, **options).model is model
    assert not any(map(torch.equal, list(model.parameters())[:1], seeded().parameters()))
    with stop_at(monkeypatch, 6, crash), pytest.raises(SystemError):
        train(examples, seeded(), **options, out=tmp_path)
    train(examples, new(), **options, out=tmp_path, resume=True)
    assert_same_weights(Checkpoint.load(tmp_path, model=new()).model, model)
    assert_same_weights(train(examples, new(), **options, out=tmp_path, resume=True).model, model)
    assert (tmp_path / "curve.png").exists()
    with pytest.raises(CheckpointError, match=r"cannot build by itself: .* a \S+.*as model="):
        Checkpoint.load(tmp_path)


SCHEDULES = {
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps),
    "milestones": lambda optimizer, steps: lr_scheduler.MultiStepLR(optimizer, [2, 7]),
    "plateau": lambda optimizer, steps: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
    "warm-up": lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LambdaLR(optimizer, lambda step: (1 + step) / 6), lr_scheduler.CosineAnnealingLR(optimizer, 3)],
        [6],
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_optimiser_and_a_schedule_equal_a_plain_loop_and_resume(name, tmp_path, monkeypatch):
    def seeded():
        torch.manual_seed(1)
        return ProtoNet(WORDS, dim=8)

    options = {**QUICK, "max_grad_norm": 0, "val_every": 1, "save_every": 4, "schedule": SCHEDULES[name]}
    options |= {"optimizer": lambda parameters: Adam(parameters, 0.01), "out": tmp_path}
    with stop_at(monkeypatch, 6, crash), pytest.raises(SystemError):
        train(SEEN, seeded(), **options)
    with pytest.raises(ValueError, match=r"trained with optimizer Adam\(lr=.*not SGD"):
        train(SEEN, seeded(), **options | {"optimizer": lambda parameters: SGD(parameters, 0.01)}, resume=True)
    trained = train(SEEN, seeded(), **options, resume=True).model

    model, sentences, sampler = seeded(), WORDS.encode(SEEN), EpisodeSampler([x.label for x in SEEN], **EPISODE)
    optimizer = Adam(model.parameters(), 0.01)
    schedule = SCHEDULES[name](optimizer, 9)
    for step in range(9):
        support, query, labels = sampler.sample(2, 2 * step)
        loss, _ = model.loss(select_rows(sentences, support), select_rows(sentences, query), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step(loss.item()) if name == "plateau" else schedule.step()
    assert_same_weights(trained, model)


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        (lambda: with_head(ProtoNet(WORDS), SubspaceHead()), None, "its head is a fastproto.SubspaceHead, not a"),
        (lambda: Model(VectorEncoder(6), SubspaceHead(0.9)), SubspaceHead, "its head has ridge=0.9, not 0.3"),
        (lambda: Backwards(WORDS), lambda: ProtoNet(WORDS), "it is a Backwards, not a fastproto.ProtoNet"),
        (lambda: Model(Hashed(), Matching(16)), lambda: Model(Hashed(), Matching(16, 1.0)), "sharpness=3.0, not 1.0"),
        (lambda: Model(Hashed(), Manhattan()), lambda: Model(Hashed(8), Manhattan()), "dim=16, not 8"),
        (lambda: Model(nn.Tanh(), Manhattan()), lambda: Model(nn.ReLU(), Manhattan()), "is a Tanh, not a ReLU"),
    ],
)
def test_weights_never_go_into_another_model(saved, given, message, tmp_path):
    Checkpoint(saved()).save(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.load(tmp_path, model=given and given())


def test_a_checkpoint_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    Checkpoint(Backwards(WORDS)).save(tmp_path)
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace("Backwards", "planted:Backwards"))
    with pytest.raises(CheckpointError, match="it is a planted:Backwards"):
        Checkpoint.load(tmp_path)


@pytest.fixture
def registries():
    before = [(table, dict(table)) for table in (HEADS, MODELS, ENCODERS)]
    yield
    for table, content in before:
        table.clear()
        table.update(content)


def test_one_registration_names_a_head_everywhere(registries, tmp_path):
    register("matching")(Matching)
    register("manhattan")(Manhattan)
    trained = train(SEEN, "matching", **QUICK, settings={"dim": 8, "sharpness": 5.0}, out=tmp_path)
    loaded = Checkpoint.load(tmp_path).model
    assert (loaded.name, loaded.head.sharpness) == ("matching", 5.0)
    assert_same_weights(loaded, trained.model)
    for name in ("matching", "manhattan"):
        assert evaluate(UNSEEN, tmp_path, model=name, episodes=2, **EPISODE).model == name
    with pytest.raises(ValueError, match="matching has to be trained"):
        evaluate(VECTORS, model="matching")
    with pytest.raises(ValueError, match="the name 'hatt' is taken"):
        register("hatt")(Matching)


def test_an_encoder_with_a_kind_is_built_by_its_checkpoint(registries, tmp_path):
    class Described(Hashed):
        kind = "hashed"
        settings = property(lambda self: {"dim": self.dim})

    trained = train(SEEN, "hatt", encoder=Described(4), **QUICK, out=tmp_path)
    assert_same_weights(Checkpoint.load(tmp_path).model, trained.model)


@pytest.mark.parametrize("blueprint", [Matching, Manhattan(), Backwards, Complete])
def test_a_class_or_a_head_stands_for_its_model(blueprint, tmp_path):
    trained = train(SEEN, blueprint, **QUICK, out=tmp_path)
    assert_same_weights(Checkpoint.load(tmp_path, model=blueprint).model, trained.model)


def test_a_cnn_that_was_given_only_a_size():
    assert train(SEEN, ProtoNet(len(WORDS)), **QUICK).vocabulary.words == WORDS.words
    with pytest.raises(ValueError, match="1000 word ids and no vocabulary"):
        train(SEEN, ProtoNet(1000), **QUICK)


def test_the_defaults_of_prepare_topk_and_attention():
    support, query = torch.randn(2, 3, 3, 4), torch.randn(5, 4)
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 0]])
    classes = Manhattan().prepare(support.masked_fill(mask[..., None] == 0, torch.nan), mask)
    logits = classes(query)
    torch.testing.assert_close(logits[1, :, 2], -(query - support[1, 2, 0]).abs().sum(1))
    assert logits[..., 1].isneginf().all()
    torch.testing.assert_close(classes.topk(query, 2), tuple(logits.topk(2)))
    assert classes.attention(query)[1, 4].tolist() == [[0.5, 0.5, 0], [0, 0, 0], [1, 0, 0]]


def test_overriding_prepare_takes_one_method():
    class Means(PreparedClasses):
        def __init__(self, support, mask):
            super().__init__(support, mask)
            self.means = support.sum(-2) / self.kept.sum(-1, keepdim=True)

        def __call__(self, query):
            return -torch.cdist(query, self.means, p=1)

    class Quick(Head):
        def prepare(self, support, support_mask=None):
            return Means(*self.checked(support, support_mask))

    quick, plain = (list(predict(VECTORS, VECTORS[:20], model=head, top_k=2)) for head in (Quick(), Manhattan()))
    assert quick == plain


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Model(Hashed(), nn.Linear(1, 1)), TypeError, r"must take \(support, query, support_mask=None\)"),
        (lambda: Model(Hashed(), Manhattan), TypeError, "head must be an nn.Module"),
        (lambda: evaluate(VECTORS, nn.DataParallel(OWN["module and head"]())), TypeError, "pass the Model itself"),
        (lambda: ProtoHATT(perceptron()), ValueError, "build the head yourself"),
        (lambda: train(SEEN, Complete(), **QUICK, settings={"dim": 3}), ValueError, "settings cannot be given here"),
        (lambda: train(SEEN, optimizer=Adam, learning_rate=0.5), ValueError, "learning_rate cannot be given here"),
        (lambda: train(SEEN, **QUICK, optimizer=Adam(Hashed().parameters())), ValueError, "none of the parameters"),
        (lambda: train(VECTORS, Complete(), **QUICK), ValueError, "takes texts, and these are ready-made vectors"),
        (lambda: evaluate(VECTORS, model=Matching), ValueError, "Matching has to be trained"),
        (lambda: evaluate(VECTORS, Model(nn.Flatten(0), Manhattan())), ValueError, "a vector for each row"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.lengthy
def test_a_joined_model_compiles_without_a_break():
    model, episode = OWN["module and head"]().eval(), (torch.randn(2, 3, 3, 6), torch.randn(2, 5, 6))
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*episode), model(*episode))


def test_logits_of_a_wrong_shape_are_refused():
    class Transposed(Manhattan):
        def forward(self, *args):
            return super().forward(*args).T

    with pytest.raises(ValueError, match=r"of shape \(25, 5\); got \(5, 25\)"):
        evaluate(VECTORS, Transposed(), episodes=2)


@pytest.mark.kernels
def test_two_processes_with_an_unused_parameter_give_the_weights_of_one(tmp_path):
    (tmp_path / "run.py").write_text(f"""
from tests.episodes.test_own_parts import *
torch.distributed.init_process_group("gloo")

def trained(**options):
    torch.manual_seed(0)
    model = Model(Hashed(), Manhattan())
    model.head.unused = nn.Parameter(torch.ones(1))
    options |= {{"optimizer": lambda p: SGD(p, 0.1, 0.9), "schedule": SCHEDULES["milestones"], "save_every": 4}}
    return train(SEEN, model, **QUICK, **options, val=UNSEEN, val_episodes=20)

shared = {{"distributed": True, "out": {str(tmp_path / "out")!r}}}
with stop_at(pytest.MonkeyPatch(), 6, crash), pytest.raises(SystemError):
    trained(**shared)
two, one = trained(**shared, resume=True), trained()
torch.testing.assert_close(two.model.state_dict(), one.model.state_dict())
assert two.training["history"][0]["val_accuracy"] == one.training["history"][0]["val_accuracy"]
torch.distributed.destroy_process_group()
""")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    python(*launcher, tmp_path / "run.py", PYTHONPATH=".")
    assert json.loads((tmp_path / "out/checkpoint.json").read_text())["training"]["processes"] == 2
