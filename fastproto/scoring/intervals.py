"""The 95% interval of an accuracy."""

import math

Z_95 = 1.96  # 95% of a normal distribution lies within this many standard deviations of its mean


def wilson_interval(right: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for the share `right / count`. It stays within 0 to 1, and has width even at those ends.

    Six of six gives (0.61, 1.0). With a count of zero nothing is known, which is (0.0, 1.0).
    """
    if not 0 <= right <= count:
        raise ValueError(f"right must be from 0 to count, which is {count}, but it is {right}")
    if count == 0:
        return 0.0, 1.0
    centre = (right + Z_95**2 / 2) / (count + Z_95**2)
    margin = Z_95 * math.sqrt(right * (count - right) / count + Z_95**2 / 4) / (count + Z_95**2)
    low = 0.0 if right == 0 else centre - margin
    high = 1.0 if right == count else centre + margin
    return low, high


def format_interval(low: float, high: float, decimals: int = 1) -> str:
    """As in "95% interval 61.0% to 100.0%"."""
    return f"95% interval {low:.{decimals}%} to {high:.{decimals}%}"
