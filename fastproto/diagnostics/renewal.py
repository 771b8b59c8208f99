"""The stored verdicts on the Triton kernels: `fastproto info` lists them, and `fastproto check` finds them again."""

import importlib
from collections.abc import Iterator, Sequence

import torch

from fastproto import backends
from fastproto.backends import verdicts
from fastproto.backends.verdicts import Variant, Verdict
from fastproto.diagnostics.processes import Task, run_each, workers
from fastproto.ops.core import trust


def cards() -> dict[str, torch.device]:
    """One device for each kind of card on which Triton can run here."""
    devices = [torch.device("cpu"), *(torch.device("cuda", i) for i in reversed(range(torch.cuda.device_count())))]
    usable = [device for device in devices if backends.obstacle("triton", device.type) is None]
    return {card: device for device in usable if (card := verdicts.card_of(device))}


def _trust_of(variant: Variant) -> trust.Trust:
    importlib.import_module("fastproto.api")  # it declares the ops
    return trust.BY_OP[variant.op]


def _check_again(variant: Variant, device: torch.device) -> str:
    """It has a process to itself, and so may set the switches."""
    precision = "tf32" if variant.tf32 else "ieee"
    torch.backends.cuda.matmul.fp32_precision = precision
    torch.backends.cudnn.conv.fp32_precision = precision  # type: ignore[attr-defined]
    return _trust_of(variant).check(variant, device, renews=True)


def renew(ops: Sequence[str]) -> Iterator[tuple[torch.device, Verdict]]:
    """Checks again, side by side, every variant of these ops that has a stored verdict."""
    tasks = [
        Task(_check_again, (variant, device))
        for card, device in cards().items()
        for variant, _ in verdicts.stored(card)
        if variant.op in ops or _trust_of(variant).kernel in ops
    ]
    for task, finding, trouble in run_each(tasks, workers(), [__name__]):
        variant, device = task.args
        yield device, Verdict(variant, finding or f"its check {trouble}")
