"""The pieces of the first part, each of which runs in its own process and writes its results as it gets them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fastproto
from bench.gpu.processes import append_record
from bench.gpu.timing import cold_calls, measure
from bench.models import corpus, jobs
from fastproto.benchmarks import machine
from fastproto.benchmarks.arena import Arena, Group, allow_tf32, contenders, failure
from fastproto.benchmarks.contest import setting_for
from fastproto.diagnostics.survey import judge


class Run(NamedTuple):
    """What all tasks share."""

    out: Path
    device: str  # "cpu" in a rehearsal
    sizes: tuple[str, ...]
    compiled_sizes: tuple[str, ...]  # those at which torch.compile runs
    uncompiled: frozenset[tuple[str, str]] = frozenset()  # the ops and precisions for which it was not ready in time


def _own_backend(run: Run) -> str:
    return "cpp" if run.device == "cpu" else "triton"


def _own_kernels(run: Run) -> contextlib.AbstractContextManager[None]:
    """Forced, so that a fallback is an error and not a figure."""
    return fastproto.use_backend(_own_backend(run))


def _groups(run: Run, op: str, precision: str, sizes: tuple[str, ...]) -> Iterator[Group]:
    return (Group(op, size, run.device, backward, precision) for size in sizes for backward in (False, True))


def describe_machine(run: Run) -> None:
    append_record(run.out / "machine.jsonl", machine.describe(run.device))


def check_op(run: Run, op: str, dtype: str) -> None:
    """The value and every gradient against float64, within the package's tolerance, on more than one tile."""
    row = judge(op, _own_backend(run), run.device, dtype)
    record = {"op": op, "dtype": dtype, "mark": "failed" if row.result == "FAIL" else None}
    append_record(run.out / "checks.jsonl", record | {"result": row.result, "detail": row.detail})


def compile_op(run: Run, op: str, precision: str) -> None:
    """Fills Triton's cache with fastproto's kernels."""
    with _own_kernels(run):
        for group in _groups(run, op, precision, run.sizes):
            arena = Arena(group)
            arena.bind(arena.workload.fused, arena.args, arena.grads)()


def compile_baselines(run: Run, op: str, precision: str) -> None:
    """Fills the cache of torch.compile. A form that fails here fails again, and is marked, when it is timed."""
    for group in _groups(run, op, precision, run.compiled_sizes):
        arena = Arena(group)
        for name, function in contenders(group).items():
            if name.startswith("compile"):
                with contextlib.suppress(Exception):
                    arena.bind(function, arena.args, arena.grads)()


def time_op(run: Run, op: str, precision: str) -> None:
    for group in _groups(run, op, precision, run.sizes):
        arena = Arena(group)
        for name, function in contenders(group).items():
            if name.startswith("compile") and group.size not in run.compiled_sizes:
                continue
            try:
                if name.startswith("compile") and (op, precision) in run.uncompiled:
                    raise TimeoutError("it was not compiled in time")
                with _own_kernels(run), setting_for(name):
                    facts = arena.judge(function) | measure(cold_calls(arena, function), run.device)
            except Exception as error:
                facts = failure(error)
            append_record(run.out / "ops.jsonl", {**arena.describe(), "contender": name, **facts})


def _steps(run: Run, model: str, precision: str) -> dict[str, Callable[[], Any]]:
    """Each contender's training step. In bfloat16 all of them run under autocast."""
    (job,) = (job for job in jobs.JOBS if job.training and job.model == model)
    allow_tf32(precision == "tf32")
    entrants = jobs.contenders(job, corpus.synthetic(64, 100), run.device, compiled=False, baseline_share=1)
    autocast = torch.autocast(run.device, torch.bfloat16, enabled=precision == "bfloat16")
    return {name: autocast(contender.call) for name, contender in entrants.items()}


def compile_model(run: Run, model: str, precision: str) -> None:
    with _own_kernels(run):
        _steps(run, model, precision)["fastproto:"]()


def time_model(run: Run, model: str, precision: str) -> None:
    for name, step in _steps(run, model, precision).items():
        try:
            with _own_kernels(run):
                facts = measure([step], run.device, most_calls=2)  # a step makes hundreds of launches
                facts["mark"] = None if step().isfinite() else "inexact"
        except Exception as error:
            facts = failure(error)
        append_record(run.out / "models.jsonl", {"model": model, "precision": precision, "contender": name, **facts})
