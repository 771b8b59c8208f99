"""Runs each task in a process of its own, since a fault on a GPU spoils every later call of its process.

`concurrent.futures` can neither stop a task at a deadline nor outlive one that crashes.
"""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

_MOST_WORKERS = 16
_GPU_BYTES_A_WORKER = 5_000_000_000


class Task(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class Outcome(NamedTuple):
    task: Task
    result: Any = None
    trouble: str | None = None  # why there is no result


def workers() -> int:
    """How many processes the cores and the GPU's memory have room for."""
    cores = min(_MOST_WORKERS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)
    if not torch.cuda.is_available():
        return cores
    return max(1, min(cores, torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_A_WORKER))


def _work(task: Task, results: Connection) -> None:
    results.send(task.function(*task.args))


def run_each(
    tasks: Iterable[Task], workers: int, preloaded: Sequence[str], deadline: float = math.inf
) -> Iterator[Outcome]:
    """Each task's outcome, as it ends. At the deadline, by `time.monotonic()`, the rest are given up.

    `preloaded` are modules to import once, in the process from which the tasks are forked. None may start CUDA.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preloaded))
    waiting = list(tasks)
    running: dict[Any, tuple[Task, Any]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < workers:
                reader, writer = context.Pipe(duplex=False)
                task = waiting.pop(0)
                process = context.Process(target=_work, args=(task, writer))
                process.start()
                writer.close()
                running[reader] = task, process
            for ready in wait(list(running), None if deadline == math.inf else deadline - time.monotonic()):
                yield _outcome(ready, *running.pop(ready))
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
    yield from (Outcome(task, trouble="was stopped at the deadline") for task, _ in running.values())
    yield from (Outcome(task, trouble="was not reached before the deadline") for task in waiting)


def _outcome(reader: Any, task: Task, process: Any) -> Outcome:
    with reader:
        try:
            result = reader.recv()
        except EOFError:
            process.join()
            return Outcome(task, trouble=f"ended with status {process.exitcode}")
    process.join()
    return Outcome(task, result)
