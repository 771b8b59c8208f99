"""The package's measure of accuracy, as assertions."""

from fastproto.diagnostics.accuracy import share_of_tolerance, worst
from fastproto.diagnostics.cases import Spec


def assert_accurate(actual, plain, exact, what):
    assert share_of_tolerance(actual, plain, exact) <= 1, what


def check(spec, args, op=None):
    share, what = worst(spec, args, op)
    assert share <= 1, what


def label(value):
    """A test's id for an op or its sizes."""
    if isinstance(value, dict):
        return "-".join(f"{axis}{size}" for axis, size in value.items())
    return value.title if isinstance(value, Spec) else None
