"""Checks each op once, and times each model's step and each op, in under nine minutes.

Everything is compiled first, on all cores. The timing then has the machine to itself. `timing.py` has the
clocks. The baselines are the eager forms of each op's workload and `torch.compile`, all with the same TF32 setting. A
contender that is inexact or fails is marked in its row, and the run goes on. If it is fastproto, the exit status is 1.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterable

from bench.gpu import report, tasks
from bench.gpu.options import add_run_options, parse
from bench.gpu.processes import run_tasks
from bench.models.plain import PLAIN
from fastproto.benchmarks.suite import ALL_WORKLOADS, WITH_GPU_KERNELS
from fastproto.diagnostics.cases import SPECS
from fastproto.diagnostics.processes import Task, workers
from fastproto.diagnostics.survey import dtypes_for

SECONDS = 500  # this leaves 40 of the nine minutes for starting, the tables and the archive
SHARE_FOR_COMPILING = 0.5


def _each(function: Callable[..., None], names: Iterable[str], precisions: Iterable[str]) -> list[Task]:
    return [Task(function, args) for args in itertools.product(names, precisions)]


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser("python -m bench.gpu.first", description=__doc__)
    add_run_options(parser, SECONDS)
    parser.add_argument("--ops", nargs="+", choices=ALL_WORKLOADS, default=WITH_GPU_KERNELS, metavar="OP")
    parser.add_argument("--models", nargs="*", choices=PLAIN, default=list(PLAIN))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    args = parse(parser)
    for name in ("machine", "checks", "ops", "models"):
        (args.out / f"{name}.jsonl").unlink(missing_ok=True)
    device, sizes = ("cpu", ("5-way",)) if args.rehearse else ("cuda", ("large", "5-way"))
    run = tasks.Run(args.out, device, sizes, compiled_sizes=() if args.no_compile else sizes[:1])

    dtypes = list(dict.fromkeys("float32" if precision == "tf32" else precision for precision in args.precisions))
    specs = [spec for spec in SPECS if spec.name in args.ops]
    checks = [Task(tasks.check_op, (x.title, dtype)) for x in specs for dtype in dtypes_for(x, "triton", dtypes)]
    own_kernels = _each(tasks.compile_model, args.models, args.precisions)
    own_kernels += _each(tasks.compile_op, args.ops, args.precisions)
    baselines = [] if args.no_compile else _each(tasks.compile_baselines, args.ops, args.precisions)
    preparing = [*checks, *own_kernels, *baselines]
    unprepared = run_tasks(preparing, run, workers(), started + SHARE_FOR_COMPILING * args.seconds)
    print(f"checked and compiled in {time.monotonic() - started:.0f} s", file=sys.stderr)

    # A check that could not finish, perhaps for lack of memory beside the others, gets a second chance alone.
    measuring = [Task(tasks.describe_machine, ()), *(task for task in checks if task in unprepared)]
    measuring += _each(tasks.time_model, args.models, args.precisions)
    for precision in args.precisions:
        measuring += _each(tasks.time_op, args.ops, [precision])
    uncompiled = frozenset(task.args for task in baselines if task in unprepared)
    troubles = run_tasks(measuring, run._replace(uncompiled=uncompiled), 1, started + args.seconds)

    troubles = {task: unprepared[task] for task in own_kernels if task in unprepared} | troubles
    print(report.markdown(args.out))
    for task, reason in troubles.items():
        print(f"- {task.function.__name__} {' '.join(task.args)} {reason}")
    return 1 if troubles or report.own_faults(args.out) else 0


if __name__ == "__main__":
    sys.exit(main())
