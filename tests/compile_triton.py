"""Compiles the Triton kernels for a GPU that need not be there, through the real launchers, and reports on each.

Run as a program, since the interpreter and the compiler cannot share a process:

    python -m tests.compile_triton --targets sm_90 --dtypes float32 bfloat16
"""

import argparse
import json
import random
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastproto
from fastproto.backends import triton as backend
from fastproto.check.accuracy import evaluate
from fastproto.check.cases import SPECS

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
DTYPES = ["float32", "tf32", "bfloat16", "float16", "float64"]  # tf32 is float32 with PyTorch's switch on
WITH_PRODUCTS = ("cross_attention", "multi_cross_scores", "conv_max_pool")


class AbsentGpu:
    """Triton keeps its binaries by device, so each target is a device."""

    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return TARGETS[self.name]

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0


def intercept(target, on_launch):
    triton.runtime.driver.set_active(AbsentGpu(target))
    torch.version.hip = "absent" if target.startswith("gfx") else None
    JITFunction.__getitem__ = lambda kernel, grid: lambda *args, **kwargs: on_launch(kernel, grid, args, kwargs)
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # no kernel runs, and some results are used as indices
    backend.obstacle = lambda device_type: None


def resources(binary):
    """Registers a thread, and bytes a thread of the local memory that spills go to."""
    if "amdgcn" in binary.asm:
        text, patterns = binary.asm["amdgcn"], (r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return [int(re.search(pattern, text)[1]) for pattern in patterns]


def facts(binary):
    code, (registers, spilled) = binary.asm.get("amdgcn") or binary.asm["ptx"], resources(binary)
    return {
        "registers": registers,
        "spilled": spilled,
        "shared": binary.metadata.shared,
        "products": "tt.dot" in binary.asm["ttir"],
        "tf32": bool(re.search(r"\.tf32|_xf32", code)),
        "half_cores": bool(re.search(r"mma\S*\.f32\.b?f16\.b?f16|v_mfma_f32_\w+f16", code)),
    }


def survey(target, dtypes, specs):
    """A launcher's tiles depend on the dtype alone. In float16 the optional arguments are left out."""
    found = {}

    def compile_only(kernel, grid, args, kwargs):
        binary = kernel.warmup(*args, grid=grid, **kwargs)
        variant = kwargs.get("OF") or "swapped" * kwargs.get("SWAP", False)
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__} {variant}".strip()
        found.setdefault(binary.hash, {"kernel": name, "target": target, "dtype": dtype, **facts(binary)})

    intercept(target, compile_only)
    for dtype in dtypes:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
        for spec in specs:
            kind = torch.float32 if dtype == "tf32" else getattr(torch, dtype)
            if dtype != "tf32" or spec.name in WITH_PRODUCTS:
                evaluate(spec.op, spec.make(batch=(2,), dtype=kind, optional=dtype != "float16"))
    return list(found.values())


def compilations(episodes):
    """How many binaries each op has asked for after the first episode, and after all. None is built."""
    keys, counts = set(), {}

    def note(*, fn, key, **_):
        keys.add((fn.module, fn.name, key))
        return True

    triton.knobs.runtime.jit_cache_hook = note
    intercept("sm_90", lambda kernel, grid, args, kwargs: kernel.warmup(*args, grid=grid, **kwargs))
    random.seed(0)
    for spec in SPECS:
        keys.clear()
        for _ in range(episodes):
            ranges = {"N": (5, 150), "K": (1, 10), "Q": (1, 50), **dict.fromkeys("TAB", (5, 128))}
            sizes = spec.sizes[0] | {axis: random.randint(*ranges[axis]) for axis in spec.axes if axis in ranges}
            evaluate(spec.op, spec.make(sizes, (random.randint(1, 4),)))
            counts[spec.name] = [counts.get(spec.name, [len(keys)])[0], len(keys)]
    return counts


def main():
    parser = argparse.ArgumentParser("python -m tests.compile_triton")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--ops", nargs="+", default=[spec.name for spec in SPECS])
    parser.add_argument("--episodes", type=int, help="count the compilations over this many random episodes instead")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with fastproto.use_backend("triton"):
        if args.episodes:
            return print(json.dumps(compilations(args.episodes)))
        specs = [spec for spec in SPECS if spec.name in args.ops]
        rows = [row for target in args.targets for row in survey(target, args.dtypes, specs)]
    if args.json:
        return print(json.dumps(rows))
    for row in [list(rows[0]), *(list(row.values()) for row in rows)]:
        print(f"{row[0]:<45}", *(f"{cell!s:>10}" for cell in row[1:]))


if __name__ == "__main__":
    main()
