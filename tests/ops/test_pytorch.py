"""The ops among PyTorch's own tools."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastproto
from fastproto.diagnostics.accuracy import evaluate, is_float
from fastproto.diagnostics.cases import SPECS
from fastproto.ops.core.execute import as_tuple
from fastproto.reference.by_class import flat_shots
from tests.support.accuracy import check, label
from tests.support.backends import GPU, SLOW, running_on

pytestmark = pytest.mark.parametrize("spec", SPECS, ids=label)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Each device, with its default back end."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    assert fastproto.backend_for(request.param) == {"cpu": "cpp", "cuda": "triton"}[request.param]
    torch.compiler.reset()
    return request.param


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def loss_of(function):
    return lambda *args: sum(y.nan_to_num(posinf=0, neginf=0).mul(0.1).sin().sum() for y in as_tuple(function(*args)))


def floats_of(args):
    return tuple(i for i, x in enumerate(args) if is_float(x))


def private_arguments(x=None, query=None, support=None, labels=None, support_mask=None, classes=None, **options):
    """Those of the op that `segment_pool` or `class_scores` calls."""
    if x is not None:
        return [x, labels, labels.new_zeros(classes, dtype=torch.bool), options["reduce"]]
    shots, labels, classes = flat_shots(support, labels, support_mask, classes)
    slots = labels.new_zeros(classes, dtype=torch.bool)
    reduce = options.get("reduce", "max")
    return [query, shots.detach().requires_grad_(), labels, slots, 0.5, options["metric"], reduce, options.get("k", 1)]


@pytest.mark.kernels
@pytest.mark.slow_on("triton-interpreter")
@pytest.mark.parametrize("target", ["cpp-portable", *SLOW, *GPU, "torch", "reference"])
def test_opcheck(spec, target):
    with running_on(target) as device:
        args = [x.requires_grad_() if is_float(x) else x for x in spec.make(spec.tiny(), (2,), device=device)]
        name = spec.name
        if name == "multi_cross_scores":  # a composite; its kernel is an op of its own
            assert set(torch.library.opcheck(torch.ops.fastproto.multi_cross_scores, args).values()) == {"SUCCESS"}
            query, support = args[:2]
            blocks = [torch.randn(shape, device=device) for shape in [(2, query.shape[-1])] * 2]
            name, args = (
                "_pair_scores",
                [query, support, *blocks, query[..., :2].exp().detach(), support[..., :2].exp().detach()],
            )
        if name == "conv_max_pool":  # likewise
            assert set(torch.library.opcheck(torch.ops.fastproto.conv_max_pool, args).values()) == {"SUCCESS"}
            name = "_conv_max_pool_segments" if spec.variant else "_conv_max_pool"
        if name in ("class_scores", "segment_pool"):
            named = dict(zip(spec.args, args, strict=True)) | spec.options
            assert set(torch.library.opcheck(getattr(torch.ops.fastproto, name), (), named).values()) == {"SUCCESS"}
            name, args = f"_{name}", private_arguments(**named)
        if name == "maxsim":
            assert set(torch.library.opcheck(torch.ops.fastproto.maxsim, args, {"k": 2}).values()) == {"SUCCESS"}
            name, args = "_maxsim", [*args, torch.zeros(2, dtype=torch.bool, device=device), "cosine"]
        if name == "nearest_prototypes":
            public = torch.library.opcheck(torch.ops.fastproto.nearest_prototypes, [*args[:2], 2, args[2]])
            assert set(public.values()) == {"SUCCESS"}
            name, args = "_nearest_prototypes", [*args, torch.zeros(2, dtype=torch.bool, device=device)]
        forward, backward = (getattr(torch.ops.fastproto, name + end).default for end in ("", "_backward"))
        grads = [torch.randn_like(y) if is_float(y) else y for y in as_tuple(forward(*args))]
        plain = [x.detach() if is_float(x) else x for x in args] + [1.0] * (len(forward._schema.arguments) - len(args))
        for op, values in [(forward, args), (backward, [[is_float(x) for x in plain], *grads, *plain])]:
            assert set(torch.library.opcheck(op, values).values()) == {"SUCCESS"}


@pytest.mark.kernels
def test_compile_once_for_all_sizes(spec, where):
    compiled = torch.compile(lambda *args: spec.op(*args), fullgraph=True, dynamic=True)
    for first, stance in [(17, "default"), (31, "fail_on_recompile")]:
        sizes = {axis: first + i for i, axis in enumerate(spec.axes)}
        with torch.compiler.set_stance(stance):
            check(spec, spec.make(sizes, (first - 13,), device=where), compiled)


@pytest.mark.kernels
def test_compile_of_func_grad(spec, where):
    args = spec.make(device=where)
    compiled = torch.compile(torch.func.grad(loss_of(spec.op), floats_of(args)), fullgraph=True, backend="aot_eager")
    close(compiled(*args), torch.func.grad(loss_of(spec.formula), floats_of(args))(*args))


@pytest.mark.kernels
@pytest.mark.parametrize("strict", [False, True])
def test_export(spec, where, strict):
    class Module(torch.nn.Module):
        def forward(self, *args):
            return spec.op(*args)

    example = tuple(spec.make(batch=(2,), device=where))
    batch = torch.export.Dim("batch")
    program = torch.export.export(
        Module(),
        example,
        dynamic_shapes=(tuple(None if name in spec.layer else {0: batch} for name in spec.args),),
        strict=strict,
    )
    assert "fastproto" in str(program.graph)
    check(spec, spec.make(batch=(5,), device=where), program.module())


def test_vmap_over_each_argument(spec, where):
    for i in range(len(spec.args)):
        args = spec.make(batch=[(3,) if j == i else (2,) for j in range(len(spec.args))], device=where)
        if list(spec.args)[i] in spec.layer:
            args[i] = torch.stack([args[i], -args[i], 2 * args[i]])
        args[i] = args[i].movedim(0, 1)
        dims = tuple(1 if j == i else None for j in range(len(args)))
        actual, grads = evaluate(torch.vmap(spec.op, dims), args)
        close(actual, evaluate(torch.vmap(spec.formula, dims), args, grads)[0])
        per_sample = [torch.vmap(torch.func.grad(loss_of(f), floats_of(args)), dims) for f in (spec.op, spec.formula)]
        close(per_sample[0](*args), per_sample[1](*args))


def test_vmap_does_not_supply_a_missing_dimension(spec):
    first, *others = spec.make()
    with pytest.raises(ValueError, match="must have shape"):
        torch.vmap(lambda x: spec.op(x, *others))(first)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_jacobians(spec, where, transform):
    args = spec.make(spec.tiny(), device=where)
    close(transform(loss_of(spec.op))(*args), transform(loss_of(spec.formula))(*args))


def test_vjp_after_its_transform_has_ended(spec, where):
    first, *others = spec.make(device=where)
    pulls = [torch.func.vjp(lambda x, f=f: loss_of(f)(x, *others), first)[1] for f in (spec.op, spec.formula)]
    with torch.no_grad():
        close(*(pull(torch.ones((), device=where)) for pull in pulls))


def test_a_maml_step(spec, where):
    args = spec.make(dtype=torch.float64, device=where)

    def adapted_loss(function):
        def run(*args):
            leaves = [x for x in args if is_float(x)]
            steps = iter(torch.autograd.grad(loss_of(function)(*args), leaves, create_graph=True))
            return loss_of(function)(*(x - 0.1 * next(steps) if is_float(x) else x for x in args))

        return run

    actual, grads = evaluate(adapted_loss(spec.op), args)
    torch.testing.assert_close(actual, evaluate(adapted_loss(spec.formula), args, grads)[0])


def test_autocast(spec, where):
    first, *others = spec.make(device=where)
    args = [x.requires_grad_() if is_float(x) else x for x in [first.bfloat16(), *others]]
    with torch.autocast(where, torch.bfloat16):
        loss = loss_of(spec.op)(*args)
    torch.testing.assert_close(loss, loss_of(spec.op)(*args), rtol=1e-2, atol=0, check_dtype=False)
    loss.backward()
    assert all(x.grad.dtype == x.dtype and x.grad.any() for x in args if is_float(x))


def test_backward_under_autocast_keeps_its_precision(spec, device):
    args = [x.requires_grad_() if is_float(x) else x for x in spec.make(device=device)]
    leaves = list(filter(is_float, args))
    expected = torch.autograd.grad(loss_of(spec.op)(*args), leaves)
    loss = loss_of(spec.op)(*args)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected)


def test_inference_mode(spec, where):
    with torch.inference_mode():
        args = spec.make(device=where)
        close(spec.op(*args), spec.formula(*args))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(spec, where, reentrant):
    args = [x.requires_grad_() if is_float(x) else x for x in spec.make(device=where)]
    leaves = [x for x in args if is_float(x)]
    checkpoint(loss_of(spec.op), *args, use_reentrant=reentrant).backward()
    close([x.grad for x in leaves], list(torch.autograd.grad(loss_of(spec.formula)(*args), leaves)))


def test_lazily_negated_and_meta_tensors(spec):
    first, *others = spec.make()
    close(spec.op(torch.complex(first, first).conj().imag, *others), spec.op(-first, *others))
    on_meta = as_tuple(spec.op(*spec.make(device="meta")))
    assert [y.shape for y in on_meta] == [y.shape for y in as_tuple(spec.op(first, *others))]


def test_the_profiler_sees_the_op(spec):
    with torch.profiler.profile() as profile:
        spec.op(*spec.make())
    assert any(event.name.startswith("fastproto::") for event in profile.events())
