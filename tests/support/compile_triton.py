"""Compiles the Triton kernels for a GPU that need not be there, through the real launchers, and reports on each.

Run it as a program, since the interpreter and the compiler cannot share a process:

    python -m tests.support.compile_triton --ops weighted_sqdist --dtypes float32 bfloat16
"""

import argparse
import json
import random
import re

import torch
import triton

import fastproto
from bench import absent_gpu
from fastproto.diagnostics.accuracy import evaluate, is_float
from fastproto.diagnostics.cases import SPECS
from fastproto.ops.core.execute import as_tuple
from tests.support import sass, thresholds

DTYPES = ["float32", "tf32", "bfloat16", "float16", "float64"]  # tf32 is float32 with PyTorch's switches on
WITH_TF32 = ("cross_attention", "multi_cross_scores", "conv_max_pool", "class_scores", "maxsim")


def episode(spec, D):
    """A 5-way episode. The convolution reads FewRel's 60 numbers a token at D = 230, and D of them otherwise."""
    sizes = {"Q": 25, "N": 5, "K": 5, "T": 40, "A": 40, "B": 200, "R": 1, "D": D, "H": D, "E": 60 if D == 230 else D}
    return {axis: sizes[axis] for axis in spec.axes}


def facts(binary):
    is_amd = "amdgcn" in binary.asm
    if is_amd:
        code = usage = binary.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"
    else:
        code, usage = binary.asm["ptx"], sass.dump(binary.asm["cubin"], "-res-usage")
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    registers, spilled = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    found = {
        "registers": registers,
        "spilled": spilled,
        "shared": binary.metadata.shared,
        "products": "tt.dot" in binary.asm["ttir"],
        "tf32": bool(re.search(r"\.tf32|_xf32", code)),
        "half_cores": bool(re.search(r"mma\S*\.f32\.b?f16\.b?f16|v_mfma_f32_\w+f16", code)),
    }
    if binary.metadata.target.arch == 90:
        instructions = sass.instructions(binary.asm["cubin"])
        found |= {
            "warps": sass.resident_warps(registers, binary.metadata.num_warps, binary.metadata.shared),
            "long_divisions": len(re.findall(r"\b(?:div|rem)\.[su]64", code)),  # each may call the division routine
            "whole": sass.count(instructions),
            "loops": [sass.count(loop) for loop in sass.innermost_loops(instructions)],
        }
    return found


def survey(spec, dtype, D, launches):
    """A row for each launch of forward, as training runs it, and of backward. float16 has no optional arguments."""
    precision = "tf32" if dtype == "tf32" else "ieee"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = precision
    kind = torch.float32 if dtype == "tf32" else getattr(torch, dtype)
    sizes = episode(spec, D)
    common = {
        "op": spec.name,
        "variant": spec.variant,
        "dtype": dtype,
        "D": D,
        "row_bytes": sizes.get("E", D) * kind.itemsize,
    }
    args = spec.make(sizes, (2,), kind, optional=dtype != "float16")
    leaves = [x.requires_grad_() for x in args if is_float(x)]
    launches.clear()
    outputs = as_tuple(spec.op(*args))
    forward_launches = len(launches)
    torch.autograd.grad(outputs, leaves, [torch.ones_like(x) for x in outputs])
    for number, launch in enumerate(launches):
        phase = "forward" if number < forward_launches else "backward"
        yield {**common, "phase": phase, "kernel": launch.kernel, **facts(launch.binary)}


def compilations(specs, episodes):
    """How many binaries each op has asked for after the first episode, and after all. None is built."""
    keys, counts = set(), {}

    def note(*, fn, key, **_):
        keys.add((fn.module, fn.name, key))
        return True

    triton.knobs.runtime.jit_cache_hook = note
    random.seed(0)
    ranges = {"N": (5, 150), "Q": (1, 50), **dict.fromkeys("TAB", (5, 600))}
    for spec in specs:
        keys.clear()
        for _ in range(episodes):
            sizes = spec.sizes[0] | {axis: random.randint(*ranges[axis]) for axis in spec.axes if axis in ranges}
            evaluate(spec.op, spec.make(sizes, (random.randint(1, 4),)))
            counts[spec.title] = [counts.get(spec.title, [len(keys)])[0], len(keys)]
    return counts


def convolve(W=3, P=None):
    pool_mask = None if P is None else torch.ones(2, P, 40, dtype=torch.bool)
    x = torch.randn(2, 40, 128, requires_grad=True)
    return fastproto.conv_max_pool(x, torch.randn(128, 128, W), pool_mask=pool_mask)


def attend(K):
    query = torch.randn(25, 128, requires_grad=True)
    return fastproto.attended_sqdist(query, torch.randn(5, K, 128), torch.randn(25, 5, K, requires_grad=True))


def sum_best(k):
    return fastproto.class_scores(torch.randn(25, 128, requires_grad=True), torch.randn(2, k, 128), reduce="topk", k=k)


# A call for each size, other than D, that a kernel is compiled for and that sets how much a program holds at once.
CALLS = {"W": convolve, "P": lambda P: convolve(P=P), "K": attend, "k": sum_best}


def most_shared_memory(axis, size, launches):
    """The most bytes that a kernel of forward or backward asks for."""
    launches.clear()
    CALLS[axis](size).sum().backward()
    return max(launch.binary.metadata.shared for launch in launches)


def describe(loop):
    size, floats = loop["instructions"], max(loop["float"], 1)
    if loop["wgmma"]:
        return f"{size}: {loop['multiply_adds'] // size} MAC{'' if loop['async_load'] else ', no cp.async'}"
    exchanges = loop["shuffle"] + loop["barrier"]
    counts = f"{floats / size:.0%} float, {loop['integer'] / floats:.2f} int, {16 * size // max(loop['bytes'], 1)}/16B"
    return f"{size}: {counts}" + (f", {exchanges} exchanges" if exchanges else "")


def print_row(row):
    line = f"{row['kernel']:<38} {row['dtype']:<8} D={row['D']} {row['registers']:>3} regs {row['shared']:>6} shared"
    if row["spilled"]:
        line += f" SPILLS {row['spilled']}"
    if "loops" in row:
        line += f" {row['warps']:>2} warps {row['whole']['widest']:>3} bits | "
        line += " | ".join(map(describe, thresholds.main_loops(row)))
        if missed := thresholds.misses(row):
            line += f" | MISSES {', '.join(missed)}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser("python -m tests.support.compile_triton")
    parser.add_argument("--target", choices=absent_gpu.TARGETS, default="sm_90")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--features", nargs="+", type=int, default=[230, 768], help="the values of D")
    parser.add_argument("--ops", nargs="+", default=[spec.title for spec in SPECS])
    parser.add_argument("--episodes", type=int, help="count the compilations over this many random episodes instead")
    parser.add_argument("--axis", choices=CALLS, help="give the shared memory at each of --sizes of this axis instead")
    parser.add_argument("--sizes", nargs="+", type=int)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    absent_gpu.install(args.target)
    torch.version.hip = "absent" if args.target.startswith("gfx") else None
    launches = absent_gpu.record_launches()
    specs = [spec for spec in SPECS if spec.title in args.ops]
    with fastproto.use_backend("triton"):
        if args.episodes:
            return print(json.dumps(compilations(specs, args.episodes)))
        if args.axis:
            return print(json.dumps([most_shared_memory(args.axis, size, launches) for size in args.sizes]))
        cases = [(spec, dtype, D) for spec in specs for dtype in args.dtypes for D in args.features]
        rows = (
            row
            for spec, dtype, D in cases
            if dtype != "tf32" or spec.name in WITH_TF32
            for row in survey(spec, dtype, D, launches)
        )
        if args.json:
            return print(json.dumps(list(rows)))
        for row in rows:
            print_row(row)


if __name__ == "__main__":
    main()
