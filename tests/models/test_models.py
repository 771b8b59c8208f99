import copy
import functools

import pytest
import torch
from torch.nn.functional import pad

from fastproto import use_backend
from fastproto.data import Sentences
from fastproto.models import MLMAN, MODELS
from fastproto.models.networks import matching
from fastproto.ops.layers import matching as layers
from tests.support import loops

MASK = torch.tensor([[1, 1, 1], [0, 1, 0], [1, 0, 1]])


@pytest.fixture(params=MODELS)
def kind(request):
    return MODELS[request.param]


@pytest.fixture
def model(kind):
    return build(kind)


def build(kind, **settings):
    model = kind(30, word_dim=5, dim=8, **settings).double().eval()
    for parameter in model.parameters():  # biases of exactly 0 make ties, whose gradient the loops would share out
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def sentences(*shape, entities=True):
    lengths = torch.randint(1, 7, shape)
    starts = [(torch.rand(shape) * lengths).long() for _ in range(2 * entities)]
    return Sentences(torch.randint(30, (*shape, 6)), torch.arange(6) < lengths[..., None], *starts)


def states(model, batch, index):
    words, mask, head, tail = batch.select(index)
    return loops.token_states(model.encoder, words[mask], head, tail)


def as_lists(model, support, query, mask):
    classes = [[states(model, support, (n, k)) for k in range(3) if mask[n, k]] for n in range(3)]
    return classes, [states(model, query, i) for i in range(4)]


@pytest.mark.parametrize("entities", [True, False])
@pytest.mark.parametrize("mask", [torch.ones(3, 3).bool(), MASK], ids=["full", "unequal"])
def test_against_the_loops(kind, entities, mask):
    check_against_the_loops(build(kind, position_dim=2 * entities), entities, mask)


@pytest.mark.parametrize(("name", "switch"), [(name, s) for name, kind in MODELS.items() for s in kind.ablations])
def test_ablations_against_the_loops(name, switch):
    torch.manual_seed(1)
    whole = build(MODELS[name])
    model = build(MODELS[name], **{switch: False})
    model.load_state_dict(whole.state_dict(), strict=False)
    episode = sentences(3, 3), sentences(4), torch.zeros(4).long()
    assert model.loss(*episode)[0] != whole.loss(*episode)[0]
    check_against_the_loops(model, True, MASK)


def check_against_the_loops(model, entities, mask):
    support, query = sentences(3, 3, entities=entities), sentences(4, entities=entities)
    classes, queries = as_lists(model, support, query, mask)
    results = [model(support, query, mask), loops.logits(functools.partial(loops.model_logit, model), classes, queries)]
    torch.testing.assert_close(*results)
    leaves = [p for p in model.parameters() if p.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), leaves) for x in results))


@pytest.mark.parametrize("length", [40, 128])
def test_padding_changes_nothing(model, length):
    support, query = sentences(3, 3), sentences(4)

    def padded(x):
        return x._replace(words=pad(x.words, (0, length - 6), value=-1), mask=pad(x.mask, (0, length - 6)))

    torch.testing.assert_close(model(padded(support), padded(query)), model(support, query))


def test_left_padding_changes_nothing(model):
    support, query = sentences(3, 3), sentences(4)
    shifted = Sentences(pad(query.words, (3, 0)), pad(query.mask, (3, 0)), query.head + 3, query.tail + 3)
    torch.testing.assert_close(model(support, shifted), model(support, query))


def test_permuted_sentences_give_permuted_logits(model):
    support, query, order = sentences(3, 3), sentences(3), torch.tensor([2, 0, 1])
    query = query._replace(mask=torch.arange(6) < torch.tensor([[2], [5], [3]]))
    torch.testing.assert_close(
        model(support.select(order), query.select(order)), model(support, query)[order][:, order]
    )


def test_the_context_attentions_scale_comes_from_the_word_vectors():
    assert build(MODELS["catt"]).head.scale == 5**-0.5


def test_mlmans_loss():
    model, support, query, labels = build(MLMAN), sentences(3, 3), sentences(4), torch.tensor([0, 1, 2, 0])
    classes, queries = as_lists(model, support, query, MASK)
    spreads = [x for q in queries for shots in classes for x in loops.mlman(model, shots, q)[1]]
    loss, logits = model.loss(support, query, labels, MASK)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, labels) + sum(spreads) / len(spreads))
    assert not model.encoder.words.weight.requires_grad


@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize(("backend", "saving"), [("reference", 4), ("cpp", 1)])
def test_mlman_in_chunks(monkeypatch, tokens, backend, saving):
    monkeypatch.setattr(layers, "FUSED", layers.FUSED._replace(memory_saving=1))
    model, episode, results = build(MLMAN), (sentences(2, 3, 3), sentences(5), torch.zeros(5).long(), MASK), []
    for limit in (1 << 20, tokens):
        monkeypatch.setattr(matching, "TOKENS_AT_ONCE", limit)
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x, to=saved: (to.append(x.numel()), x)[1], lambda x: x)
        with use_backend(backend), hooks:
            loss, logits = model.loss(*episode)
        results.append(
            ([logits, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])], sum(saved))
        )
    torch.testing.assert_close(results[0][0], results[1][0])
    assert results[1][1] < results[0][1] / saving


def test_queries_one_at_a_time_on_a_support_encoded_once(model, monkeypatch):
    support, query = sentences(50, 3), sentences(5)
    expected, encode, shapes = model(support, query), model.encode, []
    monkeypatch.setattr(model, "encode", lambda x: (shapes.append(x.words.shape[:-1]), encode(x))[1])
    classes = model.prepare(support)
    torch.testing.assert_close(torch.cat([classes(query.select([i])) for i in range(5)]), expected)
    assert shapes == [(50, 3)] + [(1,)] * 5
    torch.testing.assert_close(classes.topk(query, 2), tuple(expected.topk(2)))
    torch.testing.assert_close(classes.attention(query).sum(-1), torch.ones_like(expected))


def test_a_batch_of_episodes_and_a_class_without_shots(model):
    support, query, mask = (
        sentences(2, 3, 3),
        sentences(2, 4),
        torch.stack([MASK, MASK * torch.tensor([[1], [0], [1]])]),
    )
    loss, logits = model.loss(support, query, torch.zeros(2, 4).long(), mask)
    torch.testing.assert_close(logits[1], model(support.select(1), query.select(1), mask[1]))
    assert logits[1, :, 1].isneginf().all()
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_its_settings_rebuild_it(model):
    twin = type(model)(**model.settings).double().eval()
    twin.load_state_dict(model.state_dict())
    support, query = sentences(3, 3), sentences(4)
    assert torch.equal(twin(support, query), model(support, query))


def test_missing_entities_are_named(model):
    with pytest.raises(ValueError, match="head and a tail entity"):
        model(sentences(3, 3), sentences(4, entities=False))


def test_distributed_data_parallel(model, tmp_path):
    support, query, twin = sentences(3, 3), sentences(4), copy.deepcopy(model)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for module in (torch.nn.parallel.DistributedDataParallel(model), twin):
            for _ in range(2):
                module(support, query).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in m.parameters() if p.requires_grad] for m in (model, twin)))


def test_autocast(model):
    support, query = sentences(3, 3), sentences(4)
    with torch.autocast("cpu", torch.bfloat16):
        loss, logits = model.float().loss(support, query, torch.zeros(4).long(), MASK)
    loss.backward()
    torch.testing.assert_close(logits, model(support, query, MASK), rtol=0.1, atol=0.2)
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.kernels
def test_compiled(model):
    torch.compiler.reset()
    support, query = sentences(3, 3), sentences(4)
    # Dynamo breaks the graph at an LSTM.
    compiled = torch.compile(model, fullgraph=model.name != "mlman", backend="aot_eager")
    torch.testing.assert_close(compiled(support, query, MASK), model(support, query, MASK))


def test_no_queries(model):
    assert model(sentences(3, 3), sentences(0)).shape == (0, 3)
