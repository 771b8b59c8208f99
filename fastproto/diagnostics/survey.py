"""Runs every op on every back end present, and makes the table of `fastproto check`."""

import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastproto import backends
from fastproto.backends import cuda
from fastproto.backends.verdicts import PASSED
from fastproto.diagnostics.accuracy import TF32_EPS, is_float, tf32_in_convolutions, worst
from fastproto.diagnostics.cases import BY_TITLE, SPECS, Sizes, Spec
from fastproto.diagnostics.emd_cases import EMD
from fastproto.diagnostics.info import kernel_of
from fastproto.diagnostics.processes import Task, run_each, workers
from fastproto.diagnostics.renewal import renew
from fastproto.ops.core.trust import CardTooOldError

HEADER = f"{'op':<24}{'back end':<10}{'device':<8}{'dtype':<10}{'result':<8}worst error, as a share of the tolerance"

# Triton compiles these sizes in, so all its cases share them. They are FewRel's.
_COMPILED_SIZES = {"D": 230, "H": 230, "E": 60, "K": 5, "R": 1}
_ONE_TILE = {"Q": 3, "N": 4, "T": 7, "A": 7, "B": 9}
_SEVERAL_TILES = {"Q": 150, "N": 140, "T": 300, "A": 70, "B": 300}
_CLASSES_WITH_SHOTS = 28  # their shots fill several tiles, and the formula's memory stays small


class Row(NamedTuple):
    op: str
    backend: str
    device: str
    dtype: str  # or tf32, which is float32 where convolutions may use TF32
    result: str  # pass, FAIL, or absent where the back end leaves the op to another
    detail: str

    def __str__(self) -> str:
        return f"{self.op:<24}{self.backend:<10}{self.device:<8}{self.dtype:<10}{self.result:<8}{self.detail}".rstrip()


def targets() -> list[tuple[str, str]]:
    """Each back end that has kernels and can run, with its device: the CPU, and one GPU of each model.

    `torch` is among them where it is forced, or is all that a GPU has.
    """
    gpus = {torch.cuda.get_device_name(i): f"cuda:{i}" for i in reversed(range(torch.cuda.device_count()))}
    pairs = [("cpp", "cpu"), *((name, gpu) for gpu in sorted(gpus.values()) for name in ("triton", "cuda"))]
    usable = [(name, device) for name, device in pairs if backends.obstacle(name, torch.device(device).type) is None]
    if backends.forced.get() == "torch":
        return [*usable, *(("torch", device) for device in ["cpu", *gpus.values()])]
    return [*usable, *(("torch", gpu) for gpu in gpus.values() if backends.obstacle("triton", "cuda"))]


def _sizes(spec: Spec, backend: str) -> list[Sizes]:
    if backend != "triton":
        return [*spec.sizes[:4], spec.large[0]]
    several = _SEVERAL_TILES | ({"N": _CLASSES_WITH_SHOTS} if "K" in spec.axes else {})
    return [{axis: (_COMPILED_SIZES | free)[axis] for axis in spec.axes} for free in (_ONE_TILE, several)]


def _cases(spec: Spec, backend: str) -> list[tuple[Sizes, Any, float]]:
    """The sizes, the leading shapes and the inputs' mean."""
    sizes = _sizes(spec, backend)
    batched = [(2,)] * len(spec.args)
    broadcast = [(2,)] + [(1,)] * (len(spec.args) - 1)
    cases = [*((some, batched, 0.0) for some in sizes), (sizes[0], broadcast, 0.0)]
    if spec.name.endswith("sqdist") or spec.options.get("metric") == "sqdist":
        cases.append((sizes[0], broadcast, 1000.0))  # far from the origin
    return cases


def dtypes_for(spec: Spec, backend: str, dtypes: Sequence[str]) -> list[str]:
    """PyTorch allows TF32 in a convolution by default, so that is the binary which float32 usually runs."""
    has_tf32 = backend == "triton" and spec.name == "conv_max_pool" and "float32" in dtypes
    return [*dtypes, *["tf32"] * has_tf32]


def _worst_of_case(spec: Spec, device: str, dtype: str, sizes: Sizes, batch: Any, mean: float) -> tuple[float, str]:
    is_tf32 = dtype == "tf32"
    with tf32_in_convolutions(is_tf32), torch.random.fork_rng([device] if device != "cpu" else []):
        torch.manual_seed(0)
        args = spec.make(sizes, batch, torch.float32 if is_tf32 else getattr(torch, dtype), device, mean=mean)
        if is_tf32:  # with inputs that TF32 holds exactly, rounding does not change which token wins
            args = [x.bfloat16().float() if is_float(x) else x for x in args]
        return worst(spec, args, eps=TF32_EPS if is_tf32 else None)


def judge(title: str, backend: str, device: str, dtype: str) -> Row:
    """One op against float64, forward and backward."""
    spec = EMD if title == EMD.title else BY_TITLE[title]
    row = Row(title, backend, device, dtype, "absent", "")
    if backend == "cuda" and not cuda.covers(kernel_of(spec.name), getattr(torch, dtype)):
        return row
    if spec is EMD and importlib.util.find_spec("scipy") is None:
        return row._replace(detail="its formula needs SciPy, which is not installed")
    results = []
    for sizes, batch, mean in _cases(spec, backend):
        case = " ".join(f"{axis}={size}" for axis, size in sizes.items()) + (f", mean {mean:g}" if mean else "")
        try:
            with backends.use_backend(backend):
                share, what = _worst_of_case(spec, device, dtype, sizes, batch, mean)
        except CardTooOldError:
            return row._replace(detail="this card is too old for it, so it runs on torch")
        except Exception as error:  # whatever a driver or a compiler raises belongs in the report
            problem = f"{type(error).__name__} at {case}: {' '.join(str(error).split())[-300:]}"
            return row._replace(result="FAIL", detail=problem)
        results.append((share, f"in the {what} at {case}"))
    share, where = max(results)
    if share <= 1:
        return row._replace(result="pass", detail=f"{share:.2f}")
    return row._replace(result="FAIL", detail=f"{share:.3g} {where}")


def tasks_of(backend: str, device: str, ops: Sequence[str], dtypes: Sequence[str]) -> list[Task]:
    specs = [spec for spec in ([*SPECS, EMD] if backend in ("cpp", "torch") else SPECS) if spec.name in ops]
    return [Task(judge, (x.title, backend, device, dtype)) for x in specs for dtype in dtypes_for(x, backend, dtypes)]


def survey(ops: Sequence[str], dtypes: Sequence[str]) -> Iterator[Row]:
    """The renewed verdicts come first, since a kernel whose stored verdict is bad would not be run.

    Triton's rows each have a process, so that they compile side by side, and come in the order in which they end.
    """
    for place, (variant, finding) in renew(ops):
        result = "pass" if finding == PASSED else "FAIL"
        yield Row("stored verdict", "triton", str(place), "", result, f"{variant}: {finding}")
    for backend, device in targets():
        tasks = tasks_of(backend, device, ops, dtypes)
        if backend != "triton":
            yield from (judge(*task.args) for task in tasks)
            continue
        for task, row, trouble in run_each(tasks, workers(), [__name__]):
            yield row or Row._make([*task.args, "FAIL", f"its process {trouble}"])
