"""Times several calls in turns, so that a busy spell of the machine falls on all of them."""

import math
import time
from collections.abc import Callable
from typing import Any


def best_seconds(calls: dict[Any, Callable[[], Any]], visits: int) -> dict[Any, float]:
    best = dict.fromkeys(calls, math.inf)
    for _ in range(visits):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def megabytes(size: int | None) -> str:
    return "–" if size is None else f"{size / 1e6:.0f}"
