"""The pytest-benchmark suite: one benchmark for each visit to each contender.

Contenders take turns, so that a busy spell of the machine falls on all of them. A baseline that fails or is inexact is
marked in its record. A benchmark fails only if the fault is fastproto's.
"""

import functools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from bench.options import devices
from fastproto.benchmarks import contest
from fastproto.benchmarks.arena import Arena, Group, Record, contenders
from fastproto.benchmarks.suite import ALL_WORKLOADS
from fastproto.benchmarks.table import OWN, table_rows
from fastproto.data.writing import replacing

SECONDS_A_VISIT = 0.1


def groups(option: Any) -> Iterator[Group]:
    for device in devices(option):
        for op in option.ops:
            for size in ALL_WORKLOADS[op].shapes:
                if ("sweep" if size.startswith("N=") else size) in option.sizes:
                    yield from (
                        Group(op, size, device, backward, dtype)
                        for dtype in option.dtypes
                        for backward in (False, True)
                    )


def names(group: Group) -> list[str]:
    """At large size fastproto also runs on bfloat16 inputs, and on one thread."""
    own, *baselines = contenders(group)
    variants = ["bfloat16", "serial"] if group.device == "cpu" else ["bfloat16"]
    return [own, *(variants if (group.size, group.precision) == ("large", "float32") else []), *baselines]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    cases = [
        pytest.param(
            group,
            name,
            visit,
            id="-".join(
                map(str, [*group[:3], "backward" if group.backward else "forward", group.precision, name, visit])
            ),
        )
        for group in groups(option)
        for visit in range(option.visits)
        for name in names(group)
        if not (option.no_compile and name.startswith("compile"))
    ]
    metafunc.parametrize(("group", "name", "visit"), cases)


arena_of = functools.lru_cache(maxsize=1)(Arena)


@functools.lru_cache(maxsize=16)
def warmed_up(group: Group, name: str) -> contest.Entrant:
    return contest.warmed_up(arena_of(group), name)


@pytest.fixture(autouse=True)
def earlier_groups_are_forgotten(group: Group, name: str, visit: int) -> None:
    if name == "fastproto" and visit == 0:
        warmed_up.cache_clear()


@pytest.fixture(scope="session")
def keep(pytestconfig: pytest.Config) -> Callable[[Record], None]:
    """Takes a record, and at once writes the rows so far."""
    records = []

    def keep_record(record: Record) -> None:
        records.append(record)
        if pytestconfig.option.rows:
            with replacing(pytestconfig.option.rows, "w") as file:
                json.dump(table_rows(records), file, indent=1)

    return keep_record


def test_speed(benchmark: Any, keep: Callable[[Record], None], group: Group, name: str, visit: int) -> None:
    call, facts = warmed_up(group, name)
    record = contest.record_of(arena_of(group), name, facts)
    if call is not None:
        if facts["slow"] and visit >= 2:
            pytest.skip("a slow contender gets two visits")
        benchmark.group = " ".join(map(str, group))
        benchmark.extra_info.update(record)
        with contest.setting_for(name):
            calls = 0
            started = time.perf_counter()
            while (
                not facts["slow"] and time.perf_counter() - started < SECONDS_A_VISIT / 4
            ):  # warms the caches, and counts
                call()
                calls += 1
            iterations = max(1, calls // 10)
            benchmark.pedantic(call, iterations=iterations, rounds=max(1, 4 * calls // iterations))
        if benchmark.stats is not None:  # None under --benchmark-disable
            record["seconds"] = benchmark.stats.stats.min
    keep(record)
    if name in OWN and facts["mark"] and visit == 0:
        pytest.fail(f"fastproto is marked {facts['mark']}: {facts.get('problem') or facts['error']}", pytrace=False)
