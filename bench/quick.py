"""`python -m bench --quick`: the same rows in minutes, without pytest.

A contender whose call takes over a second is run only once. The baselines' results are not checked, nor are those of
such a slow call.
"""

import time
from argparse import Namespace
from collections.abc import Iterator, Mapping

from bench.test_speed import groups, names
from fastproto.benchmarks import contest, machine
from fastproto.benchmarks.arena import Arena, Record, contenders, failure
from fastproto.benchmarks.contest import Entrant
from fastproto.benchmarks.table import OWN, Row, table_rows
from fastproto.ops.core.execute import as_tuple

_ONE_CALL = 1.0  # seconds
_SECONDS_A_VISIT = 0.02
_COLD = 0.1  # seconds; a first call that is shorter may be mostly the cost of starting
_HOPELESS = 1.5  # a baseline this many times slower than the best one is not visited again


def _called_once(arena: Arena, name: str) -> Entrant:
    """One call gives both a time and the memory."""
    function = contenders(arena.group)[name]
    call = machine.synchronized(arena.bind(function, arena.args, arena.grads), arena.group.device)
    facts: Record = {"mark": None}
    outputs = list(arena.grads)

    def timed() -> None:
        started = time.perf_counter()
        results = as_tuple(call())
        facts["seconds"] = time.perf_counter() - started
        outputs.extend(results if arena.group.backward else ())

    try:
        if name not in OWN:
            arena.check_memory(function)
        with contest.setting_for(name):
            peak = machine.peak_bytes(timed, arena.group.device) if name in ("fastproto", "plain") else None
            if "seconds" not in facts:
                timed()
    except Exception as error:  # an allocator may raise anything
        return Entrant(None, failure(error))
    facts["workspace"] = None if peak is None else max(0, peak - sum(x.nbytes for x in outputs))
    return Entrant(call if facts["seconds"] < _ONE_CALL else None, facts)


def _is_due(name: str, visit: int, best: Mapping[str, float]) -> bool:
    if name in OWN:
        return visit == 0 or name == "fastproto"
    if visit == 0 and best[name] < _COLD:
        return True
    return best[name] < _HOPELESS * min(seconds for other, seconds in best.items() if other not in OWN)


def _records(arena: Arena, visits: int) -> list[Record]:
    entrants = {name: _called_once(arena, name) for name in contenders(arena.group) if not name.startswith("compile")}
    if entrants["fastproto"].call:
        entrants |= {name: contest.warmed_up(arena, name) for name in names(arena.group) if name in OWN}
    known = {name: facts["seconds"] for name, (_, facts) in entrants.items() if "seconds" in facts}
    calls = {name: call for name, (call, _) in entrants.items() if call}
    best = contest.best_seconds(
        calls, visits, _SECONDS_A_VISIT, known=known, is_due=_is_due, setting=contest.setting_for
    )
    timed = {name: {"seconds": seconds} for name, seconds in best.items()}
    return [contest.record_of(arena, name, facts | timed.get(name, {})) for name, (_, facts) in entrants.items()]


def rows(args: Namespace) -> Iterator[Row]:
    for group in groups(args):
        yield from table_rows(_records(Arena(group), args.visits))
