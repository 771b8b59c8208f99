"""Every limit on what users bring. docs/data.md lists them."""

import contextlib
import os
from pathlib import Path

LINE = 1 << 24  # characters
TEXT = 1 << 24  # characters of one text, in any format
JSON_LINE = 1 << 30  # a whole document is often one line
CLASSES = 10_000_000
IMAGE_PIXELS = 1 << 26
IMAGE_BYTES = 1 << 28
IMAGE_ASPECT = 100  # an encoder scales the shorter side to its own size, and the longer one with it
START = 1 << 24  # bytes of a file, by which its encoding is chosen
UNPACKED = 1 << 28  # bytes that any compressed file may unpack to
UNPACKED_RATIO = 100  # beyond that, the most that it may grow


def memory() -> int | None:
    """The bytes that this machine has, swap included, or the smaller allowance of its container."""
    found = []
    with contextlib.suppress(OSError, ValueError):
        sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        found.append(1024 * (int(sizes["MemTotal:"]) + int(sizes["SwapTotal:"])))
    with contextlib.suppress(OSError, ValueError):
        found.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with contextlib.suppress(AttributeError, OSError, ValueError):
        found = found or [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    return min(found, default=None)


def check_memory(needed: int, what: str, remedy: str, available: int | None = None) -> None:
    """`needed` must be a lower bound in bytes, so that nothing is refused that could have run."""
    available = available or memory()
    if available is not None and needed > available:
        raise ValueError(
            f"{what} would need at least {needed // 10**8 / 10:,.1f} GB of memory, and there is "
            f"{available / 1e9:.1f}; {remedy}"
        )


def check_unpacked(size: int, packed_size: int) -> None:
    limit = max(UNPACKED, UNPACKED_RATIO * packed_size)
    if size > limit:
        raise ValueError(f"it unpacks to more than the limit of {limit:,} bytes; save it without compression")
    check_memory(size, "unpacking it", "split it")


def check_classes(count: int) -> None:
    if count > CLASSES:
        raise ValueError(
            f"there are {count:,} classes, and the limit is {CLASSES:,}; is the label column the right one?"
        )
