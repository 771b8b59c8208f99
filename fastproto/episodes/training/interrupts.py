"""Lets Ctrl-C wait for the end of a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupt(enabled: bool) -> Iterator[threading.Event]:
    """A first Ctrl-C only sets the event, so that the step can end and be saved. A second one interrupts at once."""
    requested = threading.Event()
    usual = signal.default_int_handler
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not enabled or not is_main_thread or signal.getsignal(signal.SIGINT) != usual:
        yield requested
        return

    def note(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGINT, usual)
    if requested.is_set():  # it came during the last step
        raise KeyboardInterrupt
