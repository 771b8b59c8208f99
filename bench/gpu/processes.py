"""Runs the tasks of `make gpu`, each in a process of its own, and keeps their records."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastproto.benchmarks.arena import Record
from fastproto.diagnostics.processes import Task, run_each

PRELOADED = ["bench.gpu.tasks", "torch._inductor.compile_fx"]


def run_tasks(tasks: Iterable[Task], common: Any, workers: int, deadline: float) -> dict[Task, str]:
    """Calls each function with `common` and its own arguments, until `time.monotonic()` reaches the deadline.

    Returns:
        The tasks that did not end well, each with the reason.
    """
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the tasks already keep the cores busy
    calls = [Task(function, (common, *args)) for function, args in tasks]
    outcomes = run_each(calls, workers, PRELOADED, deadline)
    return {Task(call.function, call.args[1:]): trouble for call, _, trouble in outcomes if trouble}


def append_record(path: Path, record: Record) -> None:
    """One write of one line, so that several processes can share the file."""
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
