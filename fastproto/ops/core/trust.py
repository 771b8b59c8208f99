"""Decides whether a call may run on Triton. A kernel is checked on the user's card before its first use there."""

import functools
import operator
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from fastproto.backends import BackendError, forced, triton, verdicts
from fastproto.backends.verdicts import PASSED, Variant
from fastproto.devices import is_capturing
from fastproto.eager.common import Passes
from fastproto.ops.core.signature import Plan, Signature
from fastproto.ops.core.trial import Comparison, Trial, failure_of
from fastproto.torch_internals import precision_reader

Key = tuple[Any, ...]

BY_OP: dict[str, "Trust"] = {}


class CardTooOldError(BackendError):
    """A forced Triton kernel needs instructions that the card lacks."""


def checks_are_on() -> bool:
    setting = os.environ.get("FASTPROTO_CHECK") or "on"
    if setting not in ("on", "off"):
        raise BackendError(f"FASTPROTO_CHECK must be on or off; got {setting!r}")
    return setting == "on"


def _common_dtype(names: Sequence[str | None]) -> torch.dtype:
    return functools.reduce(torch.promote_types, [getattr(torch, name) for name in names if name and "float" in name])


@contextmanager
def _sigterm_deferred() -> Iterator[None]:
    """A job that is cancelled during a check ends after it, so that the kernel is not blamed for its death."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    has_come = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: has_come.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if has_come.is_set():
            signal.raise_signal(signal.SIGTERM)


class Trust:
    """What is known of one op's kernels, which are in the module `kernel`."""

    def __init__(self, signature: Signature, trial: Trial, eager: Passes, kernel: str) -> None:
        self.signature = signature
        self.trial = trial
        self.eager = eager
        self.kernel = kernel
        axes = dict.fromkeys(axis for arg in signature.inputs for axis in arg.dims.split())
        self.compiled_axes = [axis for axis in axes if axis not in trial.sizes]
        self._compiled_sizes = operator.itemgetter(*self.compiled_axes)
        self._first_option = len(signature.inputs) + signature.has_scale
        self._precision = precision_reader(trial.tf32_switch) if trial.tf32_switch else str
        self.passed: set[Key] = set()
        self.refused: dict[Key, BackendError] = {}  # each with the reason, which is raised if Triton is forced
        self.has_warned = False
        BY_OP[signature.name] = self

    def _key(self, plan: Plan, args: Sequence[Any], saves: bool, needs: tuple[bool, ...] | None) -> Key:
        sizes = self._compiled_sizes(plan.sizes)
        return sizes, plan.operands, args[self._first_option :], self._precision(), saves, needs

    def allows(self, plan: Plan, args: Sequence[Any], saves: bool, needs: tuple[bool, ...] | None = None) -> bool:
        """Whether Triton may run forward or, with `needs`, backward. If it is forced and may not, this raises."""
        key = self._key(plan, args, saves, needs)
        if key in self.passed:
            return True
        if needs and not self.allows(plan, args, saves):  # backward reads what forward saved, or runs it again
            return False
        reason = self.refused.get(key) or self._examine(key, self._variant(plan, args, saves, needs), args[0].device)
        return reason is None or self._refuse(reason)

    def note_failure(
        self, error: Exception, plan: Plan, args: Sequence[Any], saves: bool, needs: tuple[bool, ...] | None = None
    ) -> None:
        """For a launch that raised although its check passed, as another alignment's binary may. It may raise again."""
        if isinstance(error, torch.OutOfMemoryError) or forced.get() == "triton" or not checks_are_on():
            raise error
        key = self._key(plan, args, saves, needs)
        self.passed.discard(key)
        self.refused[key] = BackendError(f"{self._variant(plan, args, saves, needs)}: {failure_of(error)}")
        self._refuse(self.refused[key])

    def _variant(self, plan: Plan, args: Sequence[Any], saves: bool, needs: tuple[bool, ...] | None) -> Variant:
        count = len(self.signature.inputs)
        dtypes = [None if x is None else str(x.dtype).removeprefix("torch.") for x in args[:count]]
        sizes = {axis: min(plan.sizes[axis], self.trial.largest.get(axis, sys.maxsize)) for axis in self.compiled_axes}
        tf32 = _common_dtype(dtypes) == torch.float32 and self._precision() == "tf32" and not torch.version.hip
        options = list(args[self._first_option :])
        gradients = None if needs is None else list(needs[:count])
        return Variant(self.signature.name, sizes, dtypes, options, tf32, saves, gradients)

    def _examine(self, key: Key, variant: Variant, device: torch.device) -> BackendError | None:
        """Why the variant must not run, or None."""
        needs_bfloat16 = self.trial.needs_bfloat16(_common_dtype(variant.dtypes), variant.tf32, variant.options)
        if shortfall := triton.shortfall(device, needs_bfloat16):
            return self.refused.setdefault(key, CardTooOldError(f"{variant}: {shortfall}"))
        card = verdicts.card_of(device)
        if card is not None and checks_are_on():
            finding = verdicts.known_finding(card, variant)
            if finding is None and is_capturing(device):
                return BackendError(f"{variant}: it cannot be checked while a graph is captured; call it once before")
            finding = finding or self.check(variant, device)
            if finding != PASSED:
                reason = f"{variant} on {card}: {finding}; `fastproto check` tries it again"
                return self.refused.setdefault(key, BackendError(reason))
        self.passed.add(key)
        return None

    def check(self, variant: Variant, device: torch.device, renews: bool = False) -> str:
        """PASSED, or what is wrong. TF32 must be set as in the variant.

        It runs in a new thread, which has none of the caller's autocast, default device, modes or transforms. Ctrl-C
        does not reach that thread either, and so cannot leave a check that looks as if it had killed its process.
        """
        card = verdicts.card_of(device)
        assert card is not None
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # a fault of earlier work is raised here, and not blamed on the kernel

        def compare() -> str:
            return Comparison(self.signature, self.trial, self.eager, variant, device).finding(self.kernel)

        with _sigterm_deferred(), ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(verdicts.settle, card, variant, compare, renews).result()
            except (torch.OutOfMemoryError, MemoryError, OSError) as error:  # the next process may have better luck
                return failure_of(error)

    def _refuse(self, reason: BackendError) -> bool:
        if forced.get() == "triton":
            raise type(reason)(f"the triton back end was forced but cannot run {reason}")
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"fastproto falls back from triton to its torch back end for {reason}", stacklevel=2)
        return False
