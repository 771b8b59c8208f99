"""Times one job's contenders in turns, and makes the table."""

import time
from collections.abc import Mapping
from typing import Any

from bench.models.jobs import Contender, Job
from fastproto.benchmarks import machine
from fastproto.benchmarks.contest import best_seconds
from fastproto.benchmarks.table import Row, machine_lines, number
from fastproto.data.markdown import aligned

SECONDS_A_VISIT = 1.0
HOPELESS = 1.5  # a form this much slower than the best of its kind gets no further visit
LONG_CALL = 10.0  # seconds; warming up adds little to a plain call this long, so its time counts
KINDS = ("fastproto", "plain", "compile")
HEADINGS = ("model", "work", "fastproto s", "plain s", "compile s", "× plain", "× compile", "MB", "plain MB")


def measure(job: Job, contenders: dict[str, Contender], device: str, visits: int) -> Row:
    """Each contender's best time and peak memory. A first call warms it up, and gives the memory."""
    peaks, first_calls = {}, {}
    for name, contender in contenders.items():
        started = time.perf_counter()
        peaks[name] = machine.peak_bytes(contender.call, device)
        first_calls[name] = time.perf_counter() - started
    long_calls = {name: x for name, x in first_calls.items() if x > LONG_CALL and name.startswith("plain")}

    def for_whole_job(best: Mapping[str, float]) -> dict[str, float]:
        return {name: seconds / contenders[name].share for name, seconds in best.items()}

    def is_due(name: str, visit: int, best: Mapping[str, float]) -> bool:
        whole = for_whole_job(best)
        kind = name.partition(":")[0]
        has_no_time = visit == 0 and name not in long_calls
        return has_no_time or whole[name] < HOPELESS * min(whole[other] for other in whole if other.startswith(kind))

    calls = {name: machine.synchronized(contender.call, device) for name, contender in contenders.items()}
    seconds = for_whole_job(best_seconds(calls, visits, SECONDS_A_VISIT, known=long_calls, is_due=is_due))
    forms: dict[str, dict[str, Any]] = {name: {"peak_bytes": peaks[name], "seconds": seconds[name]} for name in calls}

    def best_of(kind: str) -> dict[str, Any]:
        return min((form for name, form in forms.items() if name.startswith(kind)), key=lambda form: form["seconds"])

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
