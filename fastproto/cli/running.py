"""Runs a parsed command, and turns its notes, warnings and errors into a line each."""

import argparse
import io
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

import fastproto.api  # noqa: F401  # a user's model may call the ops through torch.ops
from fastproto.arguments import spelled_by
from fastproto.backends import BackendError
from fastproto.checkpoint.errors import ModelNeededError
from fastproto.cli.models import OWN_CLASS
from fastproto.cli.spelling import spelling_for
from fastproto.data.text import printable
from fastproto.data.writing import naming_if_full
from fastproto.episodes.distributed import is_first
from fastproto.models.encoders.cache import DamagedCacheWarning


def _tell(kind: str, message: object) -> None:
    if kind == "error" or is_first():
        print(f"fastproto: {kind}: {printable(str(message))}", file=sys.stderr)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell("note", record.getMessage())


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    """Sends warnings and the library's notes to standard error, a line each."""
    logger = logging.getLogger("fastproto")
    notes = _Notes()
    earlier_level = logger.level
    propagated = logger.propagate
    logger.addHandler(notes)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            warnings.simplefilter("error", DamagedCacheWarning)
            yield
    finally:
        logger.removeHandler(notes)
        logger.setLevel(earlier_level)
        logger.propagate = propagated


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Schedulers and `timeout` send SIGTERM. It gets whichever handler Ctrl-C has at that moment."""

    def interrupt(_: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler):  # a shell's background job ignores Ctrl-C
            raise KeyboardInterrupt
        handler(signal.SIGINT, frame)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _drop_unwritable_output() -> None:
    """Python would try to write it again on leaving, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _mention_unused_gpu(args: argparse.Namespace) -> None:
    if getattr(args, "device", None) == "cpu" and torch.cuda.is_available():
        _tell("note", "this runs on the CPU, although there is a GPU; --device cuda uses it")


def run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a user's characters
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        with _sigterm_as_ctrl_c(), _messages_on_stderr(), spelled_by(spelling_for(args)):
            _mention_unused_gpu(args)
            args.run(args)
            with naming_if_full("standard output"):
                sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        _drop_unwritable_output()
        _tell("error", f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)
        return 1
    except ModelNeededError as error:
        _tell("error", f"{error.problem}; name its class with --model {OWN_CLASS}")
        return 1
    except (ValueError, BackendError, DamagedCacheWarning) as error:
        _tell("error", error)
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        _tell("error", "there is not enough memory; lower --way, --shot, --queries or --batch, or use less data")
        return 1
    except KeyboardInterrupt as error:
        _tell("error", "; ".join(["interrupted", *error.args]))
        return 130
    return 0
