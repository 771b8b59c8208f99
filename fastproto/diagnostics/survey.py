"""Runs every op on every back end present, and makes the table of `fastproto check`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fastproto import backends
from fastproto.backends import cuda
from fastproto.diagnostics.accuracy import without_tf32, worst
from fastproto.diagnostics.cases import SPECS, Spec
from fastproto.diagnostics.info import kernel_of

HEADER = f"{'op':<24}{'back end':<10}{'device':<8}{'dtype':<10}{'result':<8}worst error, as a share of the tolerance"


class Verdict(NamedTuple):
    op: str
    backend: str
    device: str
    dtype: str
    result: str  # pass, FAIL, or absent where the CUDA extension has no such kernel
    detail: str

    def __str__(self) -> str:
        return f"{self.op:<24}{self.backend:<10}{self.device:<8}{self.dtype:<10}{self.result:<8}{self.detail}".rstrip()


def targets() -> list[tuple[str, str]]:
    """Each back end that has kernels and can run, with its device: the CPU, and one GPU of each model."""
    gpus = {torch.cuda.get_device_name(i): f"cuda:{i}" for i in reversed(range(torch.cuda.device_count()))}
    pairs = [("cpp", "cpu"), *((name, gpu) for gpu in sorted(gpus.values()) for name in ("triton", "cuda"))]
    return [(name, device) for name, device in pairs if backends.obstacle(name, torch.device(device).type) is None]


def _judge(spec: Spec, backend: str, device: str, dtype: torch.dtype) -> tuple[str, str]:
    if backend == "cuda" and not cuda.covers(kernel_of(spec.name), dtype):
        return "absent", ""
    batched = [(2,)] * len(spec.args)
    broadcast = [(2,)] + [(1,)] * (len(spec.args) - 1)
    cases = [(sizes, batched, 0.0) for sizes in (*spec.sizes[:4], spec.large[0])]
    cases.append((spec.sizes[0], broadcast, 0.0))
    if spec.name.endswith("sqdist") or spec.options.get("metric") == "sqdist":
        cases.append((spec.sizes[0], broadcast, 1000.0))  # far from the origin
    results = []
    for sizes, batch, mean in cases:
        case = " ".join(f"{axis}={size}" for axis, size in sizes.items()) + (f", mean {mean:g}" if mean else "")
        try:
            with (
                backends.use_backend(backend),
                without_tf32(),
                torch.random.fork_rng([device] if device != "cpu" else []),
            ):
                torch.manual_seed(0)
                share, what = worst(spec, spec.make(sizes, batch, dtype, device, mean=mean))
        except Exception as error:  # whatever a driver or a compiler raises belongs in the report
            return "FAIL", f"{type(error).__name__} at {case}: {' '.join(str(error).split())[-300:]}"
        results.append((share, f"in the {what} at {case}"))
    share, where = max(results)
    return ("pass", f"{share:.2f}") if share <= 1 else ("FAIL", f"{share:.3g} {where}")


def survey(ops: Sequence[str], dtypes: Sequence[str]) -> Iterator[Verdict]:
    for backend, device in targets():
        for spec in (spec for spec in SPECS if spec.name in ops):
            for name in dtypes:
                yield Verdict(spec.title, backend, device, name, *_judge(spec, backend, device, getattr(torch, name)))
