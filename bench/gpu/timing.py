"""Times calls on a GPU: by CUDA events, which leave out the host, and by the wall clock, which does not.

L2 is emptied first, and the calls take turns over copies of their inputs, so that none finds them in the cache.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastproto.benchmarks.arena import Arena, Record
from fastproto.benchmarks.workload import Function

Call = Callable[[], Any]

ROUNDS = 5
MOST_CALLS_A_ROUND = 20  # more could overflow the queue of launches, and the events would then time the host
SECONDS_A_ROUND = 0.02
CYCLES_A_SECOND = 4e9  # twice any GPU's clock, so that a stall outlasts the launches behind it


def _l2_bytes(device: str) -> int:
    return 1 if device == "cpu" else torch.cuda.get_device_properties(device).L2_cache_size


def cold_calls(arena: Arena, function: Function) -> list[Call]:
    """The same call on copies of the inputs. Either they fill L2 twice, or a round uses none of them again."""
    size = sum(x.nbytes for x in arena.args)
    copies = min(MOST_CALLS_A_ROUND, 1 + 2 * _l2_bytes(arena.group.device) // size)
    return [
        arena.bind(function, [x.clone() for x in arena.args], [x.clone() for x in arena.grads]) for _ in range(copies)
    ]


def _wall_seconds(calls: Sequence[Call], device: str) -> float:
    _empty_l2(device)
    torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    for call in calls:
        call()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def _event_seconds(calls: Sequence[Call], device: str, wall_seconds: float) -> float:
    """The GPU is stalled while the host queues the calls, so it then runs them with no gaps."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    _empty_l2(device)
    torch.cuda._sleep(int(wall_seconds * CYCLES_A_SECOND))
    start.record()
    for call in calls:
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _empty_l2(device: str) -> None:
    torch.empty(_l2_bytes(device), dtype=torch.float32, device=device).sum()


def measure(calls: Sequence[Call], device: str, most_calls: int = MOST_CALLS_A_ROUND) -> Record:
    """The median seconds of one call, over rounds that take the calls in turn. A rehearsal has the wall clock alone."""
    _wall_seconds(calls[:1], device)
    count = max(1, min(most_calls, int(SECONDS_A_ROUND / _wall_seconds(calls[:1], device))))
    one_round = list(itertools.islice(itertools.cycle(calls), count))
    wall = statistics.median(_wall_seconds(one_round, device) for _ in range(ROUNDS))
    busy = (
        wall if device == "cpu" else statistics.median(_event_seconds(one_round, device, wall) for _ in range(ROUNDS))
    )
    return {"seconds": busy / count, "wall_seconds": wall / count}
