"""Lets Ctrl-C and SIGTERM wait for the end of a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def deferred_interrupt(enabled: bool) -> Iterator[threading.Event]:
    """The first `KeyboardInterrupt` from either signal's handler only sets the event, so that the step can be saved.

    A second one interrupts at once. A signal with no handler in Python is left as it is.
    """
    requested = threading.Event()
    handlers: dict[int, Any] = {}
    if enabled and threading.current_thread() is threading.main_thread():
        handlers = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM) if callable(signal.getsignal(x))}

    def defer(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except KeyboardInterrupt:
            if requested.is_set():
                raise
            requested.set()

    for number in handlers:
        signal.signal(number, defer)
    try:
        yield requested
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if requested.is_set():  # it came during the last step
        raise KeyboardInterrupt
