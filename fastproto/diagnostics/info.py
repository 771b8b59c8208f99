"""What will run on this machine, and why."""

import importlib
import platform
import warnings

import torch

import fastproto
from fastproto import backends
from fastproto.backends import cpp, cuda, verdicts
from fastproto.diagnostics.renewal import cards
from fastproto.ops.core.trust import checks_are_on


def kernel_of(op: str) -> str:
    """The forward kernel of a public op."""
    return f"{'masked_pool' if op.startswith('masked') else op}.forward"


def _describe_extension() -> str:
    ops = [op for op in fastproto.__all__ if hasattr(fastproto.reference, op) and op != "emd"]  # that runs on the CPU
    lacks = [op for op in ops if not cuda.covers(kernel_of(op))]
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


def _describe_verdicts(card: str) -> list[str]:
    found = dict.fromkeys(f"  {variant}: {finding}" for variant, finding in verdicts.stored(card))
    setting = "" if checks_are_on() else ", which FASTPROTO_CHECK=off overrides"
    return ["", f"Verdicts on {card}{setting}:", *(found or ["  none yet; each kernel is checked on its first use"])]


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
    if torch.backends.mps.is_available():
        rows["MPS tensors"] = backends.forced.get() or "torch"
    lines = [f"{key:<13}{value}" for key, value in rows.items()]
    return "\n".join([*lines, *(line for card in cards() for line in _describe_verdicts(card))])
