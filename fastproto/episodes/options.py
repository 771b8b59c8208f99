"""Checks that training, evaluation and prediction share, and their progress bar."""

import sys
from numbers import Integral
from typing import Any

import torch
from tqdm import tqdm


def at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")


def usable_device(device: torch.device | str) -> torch.device:
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # PyTorch raises each of these for some device
        raise ValueError(f"device {str(device)!r} cannot be used: {str(error).splitlines()[0][:200]}") from None
    return probe.device


def refuse_nan(logits: torch.Tensor) -> None:
    if logits.isnan().any():
        raise ValueError("the model's logits hold NaN, so its weights are damaged")


def progress_bar(total: int | None, unit: str, shown: bool, done: int = 0) -> Any:
    # A log file keeps every refresh, so it gets fewer.
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(total=total, initial=done, unit=unit, disable=not shown, mininterval=interval)
