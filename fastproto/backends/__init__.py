"""Picks the back end for a device.

`cpp` runs CPU tensors, `triton` CUDA tensors, and `torch` everything else. `cuda`, the optional extension,
runs on request or where Triton cannot, and `reference` only on request. ops/core/execute.py passes on a call
that the back end has no kernel for.
"""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from fastproto.backends import cpp, cuda, triton

MODULES = {"cpp": cpp, "triton": triton, "cuda": cuda}
NAMES = (*MODULES, "torch", "reference")
DEFAULTS = {"cpu": "cpp", "cuda": "triton"}

forced: ContextVar[str | None] = ContextVar("backend", default=os.environ.get("FASTPROTO_BACKEND") or None)


class BackendError(RuntimeError):
    """A forced back end cannot run."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces this thread's ops onto one back end, and their backward passes too.

    An op raises if the back end is missing, does not serve the tensors' device, or has a kernel that fails its check.
    A call that it has no kernel for, such as an empty one, still runs elsewhere.
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}; got {name!r}")
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)


def backend_for(device: torch.device | str = "cpu") -> str:
    """The name of the back end that ops on this device run on now."""
    return pick(torch.device(device).type, forced.get())


def obstacle(name: str, device_type: str) -> str | None:
    """Why a back end cannot run tensors of this kind of device, and how to mend it; None if it can."""
    return MODULES[name].obstacle(device_type) if name in MODULES else None


@functools.cache
def stand_in(device_type: str) -> str:
    """What runs a call that the CUDA extension has no kernel for."""
    return "torch" if obstacle("triton", device_type) else "triton"


@functools.cache
def pick(device_type: str, wanted: str | None) -> str:
    """The back end for this kind of device, where `wanted` is a forced one. The cache makes each warning come once."""
    if wanted is not None and wanted not in NAMES:
        raise BackendError(f"FASTPROTO_BACKEND must be one of {', '.join(NAMES)}; got {wanted!r}")
    name = wanted or DEFAULTS.get(device_type, "torch")
    reason = obstacle(name, device_type)
    if reason is None:
        return name
    if wanted:
        raise BackendError(f"the {name} back end was forced but cannot run: {reason}")
    other = "cuda" if name == "triton" and not obstacle("cuda", device_type) else "torch"
    where = "CUDA extension" if other == "cuda" else "slower torch back end"
    warnings.warn(f"fastproto falls back from {name} to its {where}: {reason}", stacklevel=2)
    return other
