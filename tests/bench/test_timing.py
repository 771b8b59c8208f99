"""The one timing loop, on a clock that only the timed calls move."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from bench.models import timing
from fastproto.benchmarks import contest


class Clock:
    def __init__(self):
        self.now = 0
        self.log = []

    def call(self, name, *durations):
        """A call that takes each of the durations in turn, and may be made no more often."""
        left = iter(durations)

        def run():
            self.log.append(name)
            self.now += next(left)

        return run


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(contest, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_calls_take_turns_and_keep_their_best(clock):
    calls = {"a": clock.call("a", 3, 1, 2), "b": clock.call("b", 5, 6, 4)}
    assert contest.best_seconds(calls, 3) == {"a": 1, "b": 4}
    assert clock.log == ["a", "b"] * 3


def test_a_visit_repeats_a_short_call(clock):
    calls = {"short": clock.call("short", 2, 1, 2), "long": clock.call("long", 9)}
    assert contest.best_seconds(calls, 1, 4) == {"short": 1, "long": 9}
    assert clock.log == ["short"] * 3 + ["long"]


def test_a_call_that_is_not_due_keeps_its_known_time(clock):
    @contextmanager
    def setting(name):
        clock.log.append(f"before {name}")
        clock.now += 100
        yield

    calls = {"a": clock.call("a", 1), "b": clock.call("b")}
    options = {"known": {"a": 2, "b": 7}, "is_due": lambda name, visit, best: best[name] < 5, "setting": setting}
    assert contest.best_seconds(calls, 1, **options) == {"a": 1, "b": 7}
    assert clock.log == ["before a", "a"]


def test_a_models_form_is_judged_by_its_time_for_the_whole_job(clock):
    """`plain:part` has the shortest call, but does a quarter of the job. Each first call only warms up."""
    contenders = {
        "fastproto": SimpleNamespace(call=clock.call("fastproto", 1, 3, 2), share=1),
        "plain:whole": SimpleNamespace(call=clock.call("whole", 1, 5, 4), share=1),
        "plain:part": SimpleNamespace(call=clock.call("part", 1, 2), share=0.25),
    }
    row = timing.measure(SimpleNamespace(_asdict=dict, work="a job"), contenders, "cpu", 2)
    assert [form["seconds"] for form in row["forms"].values()] == [2, 4, 8]
    assert row["plain"]["seconds"] == 4
