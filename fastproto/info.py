"""What will run on this machine, and why."""

import importlib
import platform
import warnings

import torch

import fastproto
from fastproto import backends
from fastproto.backends import cpp


def _choice(device_type: str) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            name = backends.pick.__wrapped__(device_type, backends.forced.get())
    except backends.BackendError as error:
        return f"an error: {error}"
    if backends.forced.get():
        return f"{name} (forced)"
    return "reference (a fall-back, for the reason above)" if name == "reference" else name


def describe() -> str:
    """The text that `fastproto info` prints."""
    pool = f"{torch.get_num_threads()} threads" if cpp.threaded else "1 thread: PyTorch's thread pool was not found"
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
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
            rows[name] = f"ready: {cpp.available[cpp.level]} (this CPU runs {', '.join(cpp.available)}), {pool}"
        else:
            rows[name] = f"ready: Triton {importlib.import_module('triton').__version__}"
    rows["CPU tensors"] = _choice("cpu")
    if gpus:
        rows["CUDA tensors"] = _choice("cuda")
    return "\n".join(f"{key:<13}{value}" for key, value in rows.items())
