import functools

import pytest
import torch

from fastproto import group_by_class, use_backend
from fastproto.models import ContextAttentionHead, HAPNHead, HATTHead, ProtoHead
from fastproto.models.heads import feature_attention, prepared
from fastproto.ops.layers import feature_scores
from tests.support import loops

D = 6
HEADS = {
    "proto": ProtoHead,
    **{f"hatt-{shots}-shot": functools.partial(HATTHead, D, shots) for shots in (1, 2, 3, 5)},
    "hatt-no-instance": functools.partial(HATTHead, D, 3, instance_attention=False),
    "hatt-no-feature": functools.partial(HATTHead, D, 3, feature_attention=False),
    "context": ContextAttentionHead,
    "context-scaled": functools.partial(ContextAttentionHead, scale=2.0),
    "hapn": functools.partial(HAPNHead, D, 3),
    "hapn-narrow-no-feature": functools.partial(HAPNHead, D, 3, hidden=2, feature_attention=False),
}
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 2, 1, 1]])


@pytest.fixture(params=HEADS)
def module(request):
    module = HEADS[request.param]().double().eval()
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return module


def episode(*batch):
    return torch.randn(*batch, 4, 5, D, dtype=torch.float64), torch.randn(*batch, 3, D, dtype=torch.float64)


@pytest.mark.parametrize("mask", [None, MASK], ids=["full", "unequal"])
def test_against_the_loops(module, mask):
    support, query = episode()
    keep = torch.ones(4, 5).bool() if mask is None else mask.bool()
    support[~keep] = torch.nan
    leaves = [support.requires_grad_(), query.requires_grad_(), *module.parameters()]
    classes = [list(shots[kept]) for shots, kept in zip(support, keep, strict=True)]
    results = [module(support, query, mask), loops.logits(functools.partial(loops.head_logit, module), classes, query)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(x.log_softmax(-1)[:, 0].sum(), leaves) for x in results))


def test_leading_dimensions_broadcast(module):
    (support, _), (_, query) = episode(2, 1), episode(3)
    logits = module(support, query, MASK)
    assert logits.shape == (2, 3, 3, 4)
    torch.testing.assert_close(logits[1, 2], module(support[1, 0], query[2], MASK))


def test_prepared_classes(module, monkeypatch):
    monkeypatch.setattr(prepared, "_NUMBERS_AT_ONCE", 8)
    support, query = episode(2)
    classes, logits = module.prepare(support, MASK), module(support, query, MASK)
    torch.testing.assert_close(classes(query), logits)
    torch.testing.assert_close(classes.topk(query, 3), tuple(logits.topk(3)))
    weights = classes.attention(query)
    assert weights.shape == (2, 3, 4, 5)
    assert not weights[:, :, MASK == 0].any()
    torch.testing.assert_close(weights.sum(-1), MASK.any(-1).double().expand(2, 3, 4))
    with pytest.raises(ValueError, match="k must be from 1 to the number of classes, 4"):
        classes.topk(query, 5)


def test_the_attention_weights_make_the_prototype(module):
    support, query = episode()
    classes = module.prepare(support, MASK)
    prototypes = (classes.attention(query).unsqueeze(-1) * support).sum(-2)
    scores = 1 if classes.feature_scores is None else classes.feature_scores
    logits = -(scores * (query.unsqueeze(1) - prototypes).square()).sum(-1)
    torch.testing.assert_close(logits[:, MASK.any(-1)], classes(query)[:, MASK.any(-1)])


def test_hapn_takes_its_feature_scores_from_another_support():
    module, (support, query), (other, _) = HAPNHead(D, 5).double().eval(), episode(), episode()
    logit = loops.hapn_head(module, list(support[1]), query[2], list(other[1]))
    torch.testing.assert_close(module(support, query, feature_support=other)[2, 1], logit)
    with pytest.raises(ValueError, match="feature_support must have the shape of support"):
        module(support, query, feature_support=other[1:])


def test_no_shots_and_no_queries(module):
    support, query = episode()
    assert module(support[:, :0], query).isneginf().all()
    assert module(support, query[:0]).shape == (0, 4)


@pytest.mark.kernels
def test_compiles_without_a_break(module):
    torch.compiler.reset()
    support, query = episode()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(support, query, MASK), module(support, query, MASK))


def test_autocast_gives_float32_logits(module):
    support, query = (x.float() for x in episode())
    with torch.autocast("cpu", torch.bfloat16):
        logits = module.float()(support, query, MASK)
    torch.testing.assert_close(logits, module(support, query, MASK), rtol=0.1, atol=0.1)


def test_bad_arguments_are_named(module):
    support, query = episode()
    for args, message in [
        ((support[0], query), "support must have shape"),
        ((support, query[:, 1:]), "query|prototypes"),
        ((support, query, MASK.double()), "support_mask must be bool or integer"),
        ((support, query, MASK[1:]), "support_mask must have shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            module(*args)


def test_prototypes_from_flat_vectors():
    support, mask, _ = group_by_class(torch.tensor([[0.0], [2.0], [10.0]]), ["a", "a", "b"])
    assert ProtoHead()(support, torch.zeros(1, 1), mask).tolist() == [[-1, -100]]


def test_feature_scores_start_near_one():
    for seed in range(100):
        torch.manual_seed(seed)
        scores = feature_attention.FeatureAttention(5)(torch.nn.functional.normalize(torch.randn(2, 5, 16), dim=-1))
        assert (scores - 1).abs().max() < 0.1


def test_feature_scores_in_chunks(monkeypatch):
    module, (support, _) = feature_attention.FeatureAttention(2).double().eval(), episode(2)
    results = []
    for elements in (1 << 20, 2000):
        monkeypatch.setattr(feature_scores, "_NUMBERS_AT_ONCE", elements)
        with use_backend("reference"):
            scores = module(support, MASK.bool())
        results.append([scores, *torch.autograd.grad(scores.square().sum(), list(module.parameters()))])
    torch.testing.assert_close(*results)
