"""Runs each task in a process of its own, since a fault on a GPU spoils every later call of its process.

`concurrent.futures` can neither stop a task at a deadline nor outlive one that crashes.
"""

import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from fastproto.benchmarks.arena import Record

# Imported once, by the process from which the tasks are forked. None of them starts CUDA.
PRELOADED = ["bench.gpu.tasks", "torch._inductor.compile_fx"]


class Task(NamedTuple):
    function: Callable[..., None]
    args: tuple[Any, ...]  # names, which say what it works on


def run_tasks(tasks: Iterable[Task], common: Any, workers: int, deadline: float) -> dict[Task, str]:
    """Calls each function with `common` and its names, until `time.monotonic()` reaches the deadline.

    Returns:
        The tasks that did not end well, each with the reason.
    """
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the tasks already keep the cores busy
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    waiting = list(tasks)
    running: dict[Any, tuple[Task, Any]] = {}
    troubles = {}
    while (waiting or running) and time.monotonic() < deadline:
        while waiting and len(running) < workers:
            task = waiting.pop(0)
            process = context.Process(target=task.function, args=(common, *task.args))
            process.start()
            running[process.sentinel] = task, process
        for sentinel in wait(list(running), deadline - time.monotonic()):
            task, process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                troubles[task] = f"ended with status {process.exitcode}"
    for task, process in running.values():
        process.kill()
        process.join()
        troubles[task] = "was stopped at the deadline"
    return troubles | dict.fromkeys(waiting, "was not reached before the deadline")


def append_record(path: Path, record: Record) -> None:
    """One write of one line, so that several processes can share the file."""
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
