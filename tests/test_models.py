import copy
import functools

import pytest
import torch
from torch.nn.functional import pad

from fastproto.data import Sentences
from fastproto.models import MODELS
from tests import loops

MASK = torch.tensor([[1, 1, 1], [0, 1, 0], [1, 0, 1]])


@pytest.fixture(params=MODELS)
def kind(request):
    return MODELS[request.param]


@pytest.fixture
def model(kind):
    return build(kind)


def build(kind, **settings):
    return kind(30, word_dim=5, dim=8, **settings).double().eval()


def sentences(*shape, entities=True):
    lengths = torch.randint(1, 7, shape)
    starts = [(torch.rand(shape) * lengths).long() for _ in range(2 * entities)]
    return Sentences(torch.randint(30, (*shape, 6)), torch.arange(6) < lengths[..., None], *starts)


def states(model, batch, index):
    words, mask, head, tail = batch.select(index)
    return loops.token_states(model.encoder, words[mask], head, tail)


@pytest.mark.parametrize("entities", [True, False])
@pytest.mark.parametrize("mask", [torch.ones(3, 3).bool(), MASK], ids=["full", "unequal"])
def test_against_the_loops(kind, entities, mask):
    model = build(kind, position_dim=2 * entities)
    support, query = sentences(3, 3, entities=entities), sentences(4, entities=entities)
    classes = [[states(model, support, (n, k)) for k in range(3) if mask[n, k]] for n in range(3)]
    queries = [states(model, query, i) for i in range(4)]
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
