"""Gets each contender ready, and times them in turns, so that a busy spell of the machine falls on all of them."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch

from fastproto.benchmarks import machine
from fastproto.benchmarks.arena import Arena, Record, contenders, failure, in_dtype
from fastproto.benchmarks.products import products_of
from fastproto.benchmarks.table import OWN
from fastproto.ops.core.execute import as_tuple

SLOW_CALL = 0.4  # seconds; a contender that takes longer gets two visits at most
_ONE_CALL = 8  # seconds; a baseline that takes longer on a CPU is run only the once that checks its result
_HOPELESS = 2  # a baseline this many times slower than the best, and longer than a visit, is not visited

Name = TypeVar("Name")


class Entrant(NamedTuple):
    call: Callable[[], Any] | None  # None if it fails, or has its time already
    facts: Record  # what is known of it before it is timed


def setting_for(name: str) -> AbstractContextManager[None]:
    """A contender is run only inside this."""
    return products_of(name.partition(":")[0])


def warmed_up(arena: Arena, name: str, with_memory: bool = True) -> Entrant:
    """`bfloat16` and `serial` name fastproto on bfloat16 inputs, and on one thread."""
    group = arena.group
    function = arena.workload.fused if name in OWN else contenders(group)[name]
    args = arena.args
    grads = arena.grads
    try:
        if name not in OWN:
            arena.check_memory(function)
        arena.find_true_results()
        with setting_for(name):
            started = time.perf_counter()
            facts = arena.judge(function)
            seconds = time.perf_counter() - started
            if seconds > _ONE_CALL and group.device == "cpu" and not name.startswith((*OWN, "compile")):
                return Entrant(None, facts | {"seconds": seconds})
            if name == "bfloat16":
                args = in_dtype(args, torch.bfloat16)
                grads = [grad.to(y.dtype) for grad, y in zip(grads, as_tuple(function(*args)), strict=True)]
                facts["error"] = None
            call = arena.bind(function, args, grads)
            call = machine.synchronized(machine.on_one_thread(call) if name == "serial" else call, group.device)
            started = time.perf_counter()
            results = as_tuple(call())
            facts["seconds"] = time.perf_counter() - started
            facts["slow"] = facts["seconds"] > SLOW_CALL
            peak = machine.peak_bytes(call, group.device) if with_memory else None
    except Exception as error:  # a compiler or an allocator may raise anything
        return Entrant(None, failure(error))
    outputs = sum(x.nbytes for x in [*arena.grads, *(results if group.backward else ())])
    return Entrant(call, facts | {"workspace": None if peak is None else max(0, peak - outputs)})


def record_of(arena: Arena, name: str, facts: Record) -> Record:
    return {**arena.describe(), **facts, "contender": name, "machine": machine.describe(arena.group.device)}


def compete(arena: Arena, with_compile: bool, visits: int, seconds_a_visit: float) -> list[Record]:
    """A record for each contender, with its best time."""
    names = [name for name in contenders(arena.group) if with_compile or not name.startswith("compile")]
    entrants = {name: warmed_up(arena, name, with_memory=name in ("fastproto", "plain")) for name in names}
    known = {name: facts["seconds"] for name, (_, facts) in entrants.items() if "seconds" in facts}
    calls = {name: call for name, (call, _) in entrants.items() if call is not None}

    def is_due(name: str, visit: int, best: Mapping[str, float]) -> bool:
        to_beat = min((seconds for other, seconds in best.items() if other not in OWN), default=math.inf)
        is_hopeless = name not in OWN and best[name] > max(_HOPELESS * to_beat, seconds_a_visit)
        return not is_hopeless and not (entrants[name].facts["slow"] and visit >= 2)

    best = best_seconds(calls, visits, seconds_a_visit, known=known, is_due=is_due, setting=setting_for)
    timed = {name: {"seconds": seconds} for name, seconds in best.items()}
    return [record_of(arena, name, entrant.facts | timed.get(name, {})) for name, entrant in entrants.items()]


def best_seconds(
    calls: Mapping[Name, Callable[[], Any]],
    visits: int,
    seconds_a_visit: float = 0,
    *,
    known: Mapping[Name, float] | None = None,
    is_due: Callable[[Name, int, Mapping[Name, float]], bool] = lambda name, visit, best: True,
    setting: Callable[[Name], AbstractContextManager[Any]] = nullcontext,
) -> dict[Name, float]:
    """Each call's shortest time. The calls take turns, and each is visited `visits` times.

    Args:
        seconds_a_visit: a visit makes its call once, and then again until this much time has passed.
        known: times that were taken before.
        is_due: says whether a call gets a visit, from its name, the visit's number and the best times so far.
        setting: gives the context in which a call is visited.
    """
    best = dict.fromkeys(calls, math.inf) | dict(known or {})
    for visit in range(visits):
        for name, call in calls.items():
            if is_due(name, visit, best):
                with setting(name):
                    best[name] = min(best[name], _visit(call, seconds_a_visit))
    return best


def _visit(call: Callable[[], Any], seconds: float) -> float:
    best = math.inf
    end = time.perf_counter() + seconds
    while best == math.inf or time.perf_counter() < end:
        started = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - started)
    return best
