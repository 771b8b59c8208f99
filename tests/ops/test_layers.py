"""The private ops that fuse whole layers in C++: against their formulas, and the models' plain paths against them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastproto import use_backend
from fastproto.diagnostics.accuracy import evaluate, is_float
from fastproto.diagnostics.cases import grid
from fastproto.models import MODELS
from fastproto.models.heads.feature_attention import FeatureAttention
from fastproto.ops.layers import bilstm_pool, feature_scores, match_tokens, word_attention
from fastproto.reference import layers as layer_reference
from tests.models.test_models import MASK, build, sentences
from tests.ops.test_ops import restrided
from tests.support.accuracy import assert_accurate
from tests.support.backends import CPP, running_on

# Each op's arguments: * marks a weight, ! a mask and # dropout's keys. Then the usual sizes, and large ones.
LAYERS = {
    feature_scores: (
        "KD *AK *A *BAK *B *BK *U #D",
        grid("KDAB", (5, 230, 32, 64), (10, 50, 32, 64), (2, 1100, 3, 5), (1, 7, 32, 64), (40, 9, 5, 3)),
    ),
    word_attention: ("TE *DEV *D *HD *H *H !T", grid("TEDHR", (40, 60, 230, 230, 1), (300, 5, 19, 7, 2))),
    match_tokens: ("AD BD AH BH *HF !A !B", grid("ABDH", (40, 200, 200, 100), (300, 290, 5, 3))),
    bilstm_pool: ("TE *SGH *SGE *SG !T #T", grid("TEH", (40, 100, 100), (150, 3, 5))),
}
RATE = 0.3


def name_of(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else value.__name__.rpartition(".")[2]


every_layer = pytest.mark.parametrize("layer", LAYERS, ids=name_of)


@pytest.fixture(params=CPP)
def cpp(request):
    with running_on(request.param):
        yield


def make(layer, sizes, batch=(), dtype=torch.float32, optional=True):
    derived = {"U": 1, "S": 2, "V": 2 * sizes.get("R", 0) + 1, "F": 3 * sizes.get("D", 0), "G": 4 * sizes.get("H", 0)}
    args = []
    for i, dims in enumerate(LAYERS[layer][0].split()):
        shape = [{**sizes, **derived}[dim] for dim in dims.lstrip("*!#")]
        leading = batch[i] if isinstance(batch, list) else batch
        if dims[0] == "*":
            args.append((torch.randn(shape) / max(shape[-1], 9) ** 0.5).to(dtype))
        elif dims[0] == "!":
            args.append(torch.rand(*leading, *shape) < torch.rand(*leading, 1) + 0.2 if optional else None)
        elif dims[0] == "#":
            args.append(torch.randint(-(1 << 31), 1 << 31, (*leading, *shape)).int() if optional else None)
        else:
            args.append(0.3 * torch.randn(*leading, *shape).to(dtype))
    return args + [RATE] * ("#" in LAYERS[layer][0])


def check(layer, args):
    actual, grads = evaluate(layer.OP, args)
    plain, _ = evaluate(layer.OP.formula, args, grads)
    exact, _ = evaluate(layer.OP.formula, [x.double() if is_float(x) else x for x in args], grads)
    for i, results in enumerate(zip(actual, plain, exact, strict=True)):
        assert_accurate(*results, f"result {i}")


def tiny(layer):
    return {axis: 2 + i % 2 for i, axis in enumerate(LAYERS[layer][1][0])}


@pytest.mark.parametrize(("layer", "sizes"), [(k, s) for k, v in LAYERS.items() for s in v[1]], ids=name_of)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sizes(cpp, layer, sizes, dtype):
    check(layer, make(layer, sizes, (3,), dtype))


@pytest.mark.kernels
@every_layer
@given(data=st.data())
def test_random_shapes_strides_batches_and_threads(cpp, threads, layer, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    threads(data.draw(st.sampled_from([1, 2, 5, 64])))
    sizes = {axis: data.draw(st.integers(1, 3 if axis == "R" else 20), label=axis) for axis in tiny(layer)}
    full = data.draw(st.sampled_from([[], [3], [2, 3], [130], [2, 70]]))
    batch = [[data.draw(st.sampled_from([n, n, 1])) for n in full] for _ in LAYERS[layer][0].split()]
    args = make(layer, sizes, batch, torch.float64, data.draw(st.booleans()))
    layouts = st.sampled_from(["dense", "transposed", "sliced"])
    args = [restrided(x, data.draw(layouts)) if isinstance(x, torch.Tensor) else x for x in args]
    actual, grads = evaluate(layer.OP, args)
    torch.testing.assert_close(actual, evaluate(layer.OP.formula, args, grads)[0], rtol=1e-9, atol=1e-9)


@every_layer
def test_every_size_may_be_zero(cpp, layer):
    check(layer, make(layer, tiny(layer), (0,)))
    for axis in set(tiny(layer)) & set("T" if layer is not feature_scores else "D"):
        check(layer, make(layer, {**tiny(layer), axis: 0}, (2,)))


@pytest.mark.lengthy
@every_layer
def test_second_order_vmap_and_opcheck(cpp, layer):
    args = make(layer, tiny(layer), (2,), torch.float64)
    mapped = [torch.stack([x, x.flip(-1)]) if is_float(x) else x for x in args]
    dims = tuple(0 if is_float(x) else None for x in args)
    actual, grads = evaluate(torch.vmap(layer.OP, dims), mapped)
    torch.testing.assert_close(actual, evaluate(torch.vmap(layer.OP.formula, dims), mapped, grads)[0])
    args = [x.requires_grad_() if is_float(x) else x for x in args]
    assert torch.autograd.gradgradcheck(layer.OP, args, fast_mode=True)
    assert set(torch.library.opcheck(layer.OP.forward_op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layer", [word_attention, match_tokens, bilstm_pool], ids=name_of)
def test_nan_under_a_mask_or_in_another_sentence_stays_there(cpp, layer):
    args = make(layer, {axis: size + 8 for axis, size in tiny(layer).items()}, (6,))
    mask = next(x for x in args if x.dtype == torch.bool)
    mask[0], mask[1] = False, True
    expected, grads = evaluate(layer.OP, args)
    args[0][~mask] = torch.nan
    torch.testing.assert_close(evaluate(layer.OP, args, grads)[0], expected, rtol=0, atol=0)
    args[0][1, 3, 2] = torch.nan
    for actual, clean in zip(layer.OP(*args), expected, strict=False):
        assert actual[1].isnan().any()
        assert torch.equal(actual[2:], clean[2:])


def test_a_wrong_weight_is_refused():
    args = make(bilstm_pool, tiny(bilstm_pool))
    with pytest.raises(ValueError, match=r"bias must have shape \(..., 2, 4H\), got \(1, 8\)"):
        bilstm_pool.OP(*args[:3], args[3][:1], *args[4:])


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_dropout_keeps_its_share_independently(rate):
    keys = torch.randint(-(1 << 31), 1 << 31, (20_000,)).int()
    factors = layer_reference.dropout(torch.ones(20_000, 64), keys, rate)
    assert factors.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (factors.mean(0) - 1).abs().max() < 0.03
    assert (factors.T.corrcoef() - torch.eye(64)).abs().max() < 0.035


def test_fused_dropout_follows_the_layer_and_the_seed(cpp):
    module, support, results = FeatureAttention(5), torch.randn(300, 5, 40), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(module(support))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    plain = feature_scores._plain(support, module.conv1, module.conv2, module.conv_final, module.dropout)
    mean = module.eval()(support)
    assert (results[0] - mean).std().item() == pytest.approx((plain - mean).std().item(), rel=0.05)
    module.train().dropout.p = 0
    assert torch.equal(module(support), mean)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_the_same_without_them(name):
    model, episode, results = build(MODELS[name]), (sentences(2, 3, 3), sentences(5), torch.zeros(5).long(), MASK), []
    for backend in (running_on("cpp-portable"), use_backend("reference")):
        with backend:
            loss, logits = model.loss(*episode)
            results.append([logits, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])])
    torch.testing.assert_close(*results)
