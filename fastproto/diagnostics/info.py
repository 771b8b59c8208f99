"""What will run on this machine, and why."""

import importlib
import platform
import warnings

import torch

import fastproto
from fastproto import backends
from fastproto.backends import cpp, cuda


def kernel_of(op: str) -> str:
    """The forward kernel of a public op."""
    return f"{'masked_pool' if op.startswith('masked') else op}.forward"


def _describe_extension() -> str:
    lacks = [op for op in fastproto.__all__ if hasattr(fastproto.reference, op) and not cuda.covers(kernel_of(op))]
    built = ", ".join(cuda.library().architectures)
    other = backends.stand_in("cuda")
    return f"ready: built for {built}; it leaves {', '.join(lacks)} and float64 to {other}"


def _describe_choice(device_type: str) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            name = backends.pick.__wrapped__(device_type, backends.forced.get())
    except backends.BackendError as error:
        return f"an error: {error}"
    if backends.forced.get():
        return f"{name} (forced)"
    return name if name in ("cpp", "triton") else f"{name} (a fall-back, for the reason above)"


def describe() -> str:
    """The text that `fastproto info` prints."""
    count = torch.get_num_threads()
    threads = "1 thread" if count == 1 else f"{count} threads"
    pool = threads if cpp.threaded else "1 thread: PyTorch's thread pool was not found"
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    gpus = [f"{gpu.name} ({gpu.major}.{gpu.minor})" for gpu in found]
    rows = {
        "fastproto": fastproto.__version__,
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "gpus": ", ".join(gpus) or "none",
    }
    for name, device_type in [("cpp", "cpu"), ("triton", "cuda"), ("cuda", "cuda")]:
        if reason := backends.obstacle(name, device_type):
            rows[name] = f"unavailable: {reason}"
        elif name == "cpp":
            rows[name] = f"ready: {cpp.instructions()} (this CPU runs {', '.join(cpp.available)}), {pool}"
        elif name == "cuda":
            rows[name] = _describe_extension()
        else:
            rows[name] = f"ready: Triton {importlib.import_module('triton').__version__}"
    rows["CPU tensors"] = _describe_choice("cpu")
    if gpus:
        rows["CUDA tensors"] = _describe_choice("cuda")
    return "\n".join(f"{key:<13}{value}" for key, value in rows.items())
