"""An episode's `way` or `shot`, which is a number or a range to draw one from."""

from typing import Any

from fastproto.arguments import argument, check_at_least


def sizes_of(name: str, value: Any, least: int) -> range:
    """The numbers that the argument allows, in ascending order."""
    if not isinstance(value, range):
        check_at_least(least, **{name: value})
        return range(value, value + 1)
    sizes = value if value.step > 0 else value[::-1]
    if not sizes or sizes[0] < least:
        got = spelled(sizes) if sizes else "an empty one"
        raise ValueError(f"{argument(name)} must be a range of numbers of at least {least}, got {got}")
    return sizes


def spelled(value: Any) -> Any:
    """A range as the command line takes it, such as "5..50", or its only number. Any other value stays as it is."""
    if not isinstance(value, range):
        return value
    first, last = value[0], value[-1]
    if first == last:
        return first
    return f"{first}..{last}" if value.step == 1 else f"{first}..{last}..{value.step}"


def parsed(text: str) -> int | range:
    """The reverse of `spelled`. A range includes both of its ends."""
    if ".." not in text:
        return int(text)
    first, last, *step = map(int, text.split("..", 2))
    return range(first, last + 1, *step)


def refuse_ranges(reason: str, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, range):
            raise ValueError(f"{argument(name)} must be a number and not a range, since {reason}")
