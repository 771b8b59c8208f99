import math

import pytest

from fastproto.scoring.intervals import format_interval, wilson_interval


def test_six_of_six_has_width():
    assert format_interval(*wilson_interval(6, 6)) == "95% interval 61.0% to 100.0%"
    assert wilson_interval(0, 6) == pytest.approx((0, 0.3903), abs=1e-4)


@pytest.mark.parametrize(("right", "count"), [(1, 2), (81, 263), (1, 29), (9999, 10000)])
def test_each_end_lies_1_96_of_its_own_standard_errors_from_the_share(right, count):
    low, high = wilson_interval(right, count)
    errors = [(right / count - end) / math.sqrt(end * (1 - end) / count) for end in (low, high)]
    assert errors == pytest.approx([1.96, -1.96])


def test_no_rows_say_nothing_and_too_many_are_refused():
    assert wilson_interval(0, 0) == (0, 1)
    with pytest.raises(ValueError, match="right must be from 0 to count"):
        wilson_interval(7, 6)
