"""`emd` has one kernel and no feature axis, so it takes the rules for every op from their tests, one by one."""

import math

import pytest
import torch
from scipy.optimize import linear_sum_assignment

import fastproto
from fastproto.diagnostics.accuracy import evaluate
from fastproto.diagnostics.emd_cases import EMD
from fastproto.ops import emd as op
from tests.ops import test_arguments, test_ops, test_pytorch
from tests.support.accuracy import check
from tests.support.backends import CPP, running_on

INF = math.inf


@pytest.fixture(params=[*CPP, "torch"])
def solver(request):
    """Each build of the kernel, and SciPy."""
    with running_on(request.param) as device:
        yield device


@pytest.fixture(params=CPP)
def kernel(request):
    with running_on(request.param):
        yield


def solved(*args):
    """The distance, and the gradient of each argument."""
    args = [torch.as_tensor(x, dtype=torch.float64) for x in args]
    return evaluate(fastproto.emd, args, [torch.ones(args[0].shape[:-2])])[0]


def assert_all_close(actual, expected):
    torch.testing.assert_close(actual, [torch.as_tensor(x, dtype=torch.float64) for x in expected], equal_nan=True)


def test_a_known_problem(solver):
    """A quarter stays at each end, and half moves at a cost of 2."""
    assert_all_close(
        solved([[0, 2], [3, 0]], [3, 1], [1, 3]), [1, [[0.25, 0.5], [0, 0.25]], [1 / 8, -3 / 8], [-3 / 8, 1 / 8]]
    )


@pytest.mark.parametrize(
    "rule",
    [
        test_ops.test_far_from_the_origin,
        test_ops.test_each_argument_broadcasts,
        test_ops.test_every_size_may_be_zero,
        test_ops.test_gradient_of_a_sum,
        test_ops.test_each_gradient_alone,
        test_ops.test_a_kept_nan_comes_out,
    ],
)
def test_the_rules_for_every_op(solver, rule):
    rule(solver, EMD)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_dtypes_and_strides(solver, dtype):
    for layout in ("dense", "transposed", "sliced", 0):
        check(EMD, [test_ops.restrided(x, layout) for x in EMD.make(batch=(2,), dtype=dtype)])
    assert fastproto.emd(torch.rand(2, 3, dtype=dtype)).dtype == torch.float32


@pytest.mark.parametrize("sizes", [(1, 9), (9, 1), (13, 16), (25, 25), (64, 49), (65, 8), (9, 130)], ids=str)
def test_sizes_against_scipy(kernel, sizes):
    check(EMD, EMD.make(dict(zip("TS", sizes, strict=True))))


def test_first_and_second_derivatives(solver):
    args = [x.requires_grad_() for x in EMD.make({"T": 3, "S": 4}, dtype=torch.float64)]
    assert torch.autograd.gradcheck(fastproto.emd, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(fastproto.emd, args, fast_mode=True)


def test_threads_change_no_bit(kernel, threads):
    args = EMD.make(EMD.sizes[2], (90,))
    threads(1)
    alone, grads = evaluate(fastproto.emd, args)
    threads(4)
    torch.testing.assert_close(evaluate(fastproto.emd, args, grads)[0], alone, rtol=0, atol=0)


def test_a_shared_cost_gets_the_sum_of_the_flows_and_none_is_saved(kernel, threads):
    threads(3)
    cost, rows, columns = EMD.make(batch=[(), (900,), (900,)])
    shared, grads = evaluate(fastproto.emd, [cost, rows, columns])
    apart, _ = evaluate(fastproto.emd, [cost.repeat(900, 1, 1), rows, columns], grads)
    torch.testing.assert_close(shared, [apart[0], apart[1].sum(0), *apart[2:]])
    assert fastproto.emd(cost.requires_grad_(), rows, columns).grad_fn.next_functions[0][0].saved == ("cpp", None)


COSTS = {
    "random": lambda x: x - 0.5,
    "ties": lambda x: (3 * x).floor(),
    "equal": torch.ones_like,
    "line": lambda x: (torch.arange(len(x))[:, None] - torch.arange(x.shape[1])).abs().double(),
    "separable": lambda x: x[:, :1] + x[:1],
    "forbidden": lambda x: x.masked_fill(torch.rand(x.shape) < 0.4, INF),
    "prohibitive": lambda x: x.masked_fill(torch.rand(x.shape) < 0.4, 1e30),
    "all sizes": lambda x: 10 ** (24 * x - 12),
    "largest": lambda x: x * 1.7e308,
    "smallest": lambda x: x * 1e-300,
}


def by_assignment(cost, rows, columns):
    """With whole masses of equal sums, a best flow pairs their units one to one."""
    units = cost.repeat_interleave(rows, 0).repeat_interleave(columns, 1).numpy() / int(rows.sum())
    try:
        return units[linear_sum_assignment(units / 1024)].sum()  # its own sums must not overflow
    except ValueError:
        return INF


@pytest.mark.parametrize("kind", COSTS)
def test_degenerate_problems(solver, kind):
    is_kernel = fastproto.backend_for() == "cpp"
    for _ in range(60 if is_kernel else 4):
        T, S, total = torch.randint(1, 80 if is_kernel and torch.rand(()) < 0.3 else 12, (3,)).tolist()
        cost = COSTS[kind](torch.rand(T, S, dtype=torch.float64))
        rows, columns = (torch.randint(n, (total,)).bincount(minlength=n) for n in (T, S))
        distance, flow, *_ = solved(cost, rows, 3 * columns)
        assert distance.item() == pytest.approx(
            by_assignment(cost, rows, columns), rel=1e-9, abs=0 if kind != "random" else 1e-15
        )
        if distance < INF:
            assert flow.min() >= 0
            assert_all_close([flow.sum(1), flow.sum(0)], [rows.double() / total, columns.double() / total])


def test_a_costly_speck_of_mass_does_not_blur_the_rest(kernel):
    """The last column is reached only at a cost of 2^50, and only from the first row, which sends it 2^−50 of all."""
    for _ in range(20):
        cost, rows, columns = (x.abs() for x in EMD.make({"T": 9, "S": 9}, dtype=torch.float64))
        columns /= columns.sum()
        speck = torch.full((9, 1), INF, dtype=torch.float64).index_fill(0, torch.tensor(0), 2.0**50)
        distance = fastproto.emd(torch.cat([cost, speck], 1), rows, torch.cat([columns, torch.tensor([2.0**-50])]))
        assert distance.item() == pytest.approx(fastproto.emd(cost, rows, columns).item() + 1, rel=1e-12)


@pytest.mark.parametrize("scale", [2.0**-1040, 2.0**1021])
def test_masses_of_any_size(solver, scale):
    cost = torch.rand(4, 5, dtype=torch.float64)
    rows = torch.tensor([1, 2, 3, 4], dtype=torch.float64)
    torch.testing.assert_close(fastproto.emd(cost, rows * scale), fastproto.emd(cost, rows))


@pytest.mark.parametrize("hidden", [math.nan, INF, -INF])
def test_a_mass_of_zero_hides_its_costs(solver, hidden):
    cost, rows, columns = EMD.make(dtype=torch.float64)
    distance, flow, of_rows, of_columns = solved(cost, rows, columns)
    pad = torch.nn.functional.pad
    padded = solved(pad(cost, (1, 0, 0, 2), value=hidden), pad(rows, (0, 2)), pad(columns, (1, 0)))
    assert_all_close(padded, [distance, pad(flow, (1, 0, 0, 2)), pad(of_rows, (0, 2)), pad(of_columns, (1, 0))])


def test_a_mass_of_zero_has_its_one_sided_derivative(solver):
    args = EMD.make(dtype=torch.float64)
    args[1][2] = args[2][2] = 0
    distance, _, *gradients = solved(*args)
    for side, gradient in enumerate(gradients, 1):
        nudged = [x.clone() for x in args]
        nudged[side][2] = 1e-6
        assert ((fastproto.emd(*nudged) - distance) / 1e-6).item() == pytest.approx(gradient[2].item(), rel=1e-4)


@pytest.mark.parametrize(
    ("cost", "rows", "distance", "gradient"),
    [
        ([[1, 2], [3, 4]], [0, 0], INF, 0),
        ([[1, INF], [INF, 4]], [1, 2], INF, 0),
        ([[INF, INF], [INF, INF]], [1, 1], INF, 0),
        ([[1, 2], [3, -INF]], [1, 1], math.nan, math.nan),
        ([[1, 2], [3, math.nan]], [1, 1], math.nan, math.nan),
        ([[1, 2], [3, 4]], [1, INF], math.nan, math.nan),
    ],
)
def test_a_problem_without_an_answer_spoils_no_other(solver, cost, rows, distance, gradient):
    results = solved([cost, [[0, 2], [3, 0]]], [rows, [3, 1]], [[1, 1], [1, 3]])
    assert_all_close([x[0] for x in results], [distance, [[gradient] * 2] * 2, [gradient] * 2, [gradient] * 2])
    assert_all_close([x[1] for x in results], solved([[0, 2], [3, 0]], [3, 1], [1, 3]))


@pytest.mark.parametrize("function", [fastproto.emd, fastproto.reference.emd])
@pytest.mark.parametrize("name", ["row_mass", "column_mass"])
def test_a_negative_mass_is_refused(function, name):
    for mass in ([1.0, -0.5], [-1.0, -1.0]):
        with pytest.raises(ValueError, match=f"emd: {name} must not be negative"):
            function(torch.rand(2, 2), **{name: torch.tensor(mass)})


def test_the_limit_of_size():
    assert fastproto.emd(torch.ones(op.MOST_POINTS, 3)) == 1
    for shape in [(2049, 1), (1, 10**9)]:
        with pytest.raises(ValueError, match=r"^emd: cost may have at most 2048 rows and 2048 columns"):
            fastproto.emd(torch.ones(()).expand(shape))


@pytest.mark.parametrize("name", EMD.args)
def test_a_wrong_argument_is_named(name):
    test_arguments.test_the_formula_has_the_same_signature(EMD)
    test_arguments.test_not_a_dense_tensor(EMD, name, torch.Tensor.numpy)
    for rule in (test_arguments.test_none, test_arguments.test_wrong_dtype, test_arguments.test_too_few_dimensions):
        rule(EMD, name)
    if name != "cost":
        test_arguments.test_disagreeing_with_an_earlier_argument(EMD, name)


@pytest.mark.parametrize(
    "rule",
    [
        test_pytorch.test_a_maml_step,
        test_pytorch.test_autocast,
        test_pytorch.test_inference_mode,
        test_pytorch.test_vjp_after_its_transform_has_ended,
        test_pytorch.test_vmap_over_each_argument,
        pytest.param(test_pytorch.test_compile_once_for_all_sizes, marks=pytest.mark.slow),
        pytest.param(test_pytorch.test_compile_of_func_grad, marks=pytest.mark.kernels),
    ],
)
def test_among_the_tools_of_pytorch(rule):
    rule(EMD, "cpu")


def test_jacobians_checkpoints_and_meta_tensors():
    for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        test_pytorch.test_jacobians(EMD, "cpu", transform)
    test_pytorch.test_activation_checkpointing(EMD, "cpu", False)
    test_pytorch.test_lazily_negated_and_meta_tensors(EMD)
    test_pytorch.test_vmap_does_not_supply_a_missing_dimension(EMD)


@pytest.mark.kernels
def test_export():
    test_pytorch.test_export(EMD, "cpu", True)


@pytest.mark.kernels
@pytest.mark.parametrize("target", ["cpp-portable", "torch"])
def test_opcheck(target):
    with running_on(target):
        args = EMD.make(EMD.tiny(), (2,))
        leaves = [x.clone().requires_grad_() for x in args]
        calls = {"emd": leaves, "_emd": leaves, "_emd_backward": [[True] * 3, torch.randn(2, 1), *args]}
        for name, values in calls.items():
            assert set(torch.library.opcheck(getattr(torch.ops.fastproto, name).default, values).values()) == {
                "SUCCESS"
            }


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("batch", [(3,), [(), (3,), (3,)]], ids=str)
def test_a_gpu_goes_by_way_of_the_cpu(batch):
    args = EMD.make(batch=batch)
    expected, grads = evaluate(fastproto.emd, args)
    actual, _ = evaluate(fastproto.emd, [x.cuda() for x in args], [grads[0].cuda()])
    torch.testing.assert_close(actual, [x.cuda() for x in expected])
