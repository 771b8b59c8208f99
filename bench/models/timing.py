"""Times one job's contenders in turns, and makes the table."""

import math
import time
from typing import Any

from bench.models.jobs import Contender, Job
from fastproto.benchmarks import machine
from fastproto.benchmarks.table import Row, machine_lines, number
from fastproto.data.markdown import aligned

SECONDS_A_VISIT = 1.0
HOPELESS = 1.5  # a form this much slower than the best of its kind gets no further visit
KINDS = ("fastproto", "plain", "compile")
HEADINGS = ("model", "work", "fastproto s", "plain s", "compile s", "× plain", "× compile", "MB", "plain MB")


def _visit(contender: Contender, device: str) -> float:
    call = machine.synchronized(contender.call, device)
    best = math.inf
    started = time.perf_counter()
    while best == math.inf or time.perf_counter() - started < SECONDS_A_VISIT:
        before = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - before)
    return best / contender.share


def measure(job: Job, contenders: dict[str, Contender], device: str, visits: int) -> Row:
    """Each contender's best time and peak memory. A first call warms it up, and gives the memory."""
    forms: dict[str, dict[str, Any]] = {
        name: {"peak_bytes": machine.peak_bytes(contender.call, device), "seconds": math.inf}
        for name, contender in contenders.items()
    }

    def best_of(kind: str) -> dict[str, Any]:
        return min((form for name, form in forms.items() if name.startswith(kind)), key=lambda form: form["seconds"])

    for visit in range(visits):
        for name, form in forms.items():
            if visit == 0 or form["seconds"] < HOPELESS * best_of(name.partition(":")[0])["seconds"]:
                form["seconds"] = min(form["seconds"], _visit(contenders[name], device))
    row: Row = {
        **job._asdict(),
        "work": job.work,
        "device": device,
        "machine": machine.describe(device),
        "forms": forms,
    }
    return row | {kind: best_of(kind) for kind in KINDS if any(name.startswith(kind) for name in forms)}


def _cells(row: Row) -> list[str]:
    memory = (row[kind]["peak_bytes"] for kind in KINDS[:2])
    return [
        row["model"] + ("" if row["device"] == "cpu" else f" ({row['device']})"),
        row["work"],
        *(number(row[kind]["seconds"]) if kind in row else "–" for kind in KINDS),
        *(number(row[kind]["seconds"] / row["fastproto"]["seconds"]) if kind in row else "–" for kind in KINDS[1:]),
        *("–" if size is None else f"{size / 1e6:.0f}" for size in memory),
    ]


def markdown(rows: list[Row]) -> str:
    return "\n".join([*machine_lines(rows), *aligned([list(HEADINGS), *map(_cells, rows)], left=2)])
