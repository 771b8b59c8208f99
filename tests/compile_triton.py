"""Compiles the Triton kernels for a GPU that need not be there, through the real launchers.

Run as a program, since the interpreter and the compiler cannot share a process. Prints one JSON object.
"""

import json
import random
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastproto
from fastproto.backends import triton as backend
from tests.accuracy import evaluate
from tests.cases import SPECS


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", 80, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(name):
    compiled = {}

    def compile_only(kernel, grid):
        def run(*args, **kwargs):
            binary = kernel.warmup(*args, grid=grid, **kwargs)
            compiled[binary.hash] = binary

        return run

    triton.runtime.driver.set_active(AbsentGpu())
    JITFunction.__getitem__ = compile_only
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # no kernel runs, and some results are used as indices
    backend.obstacle = lambda device_type: None
    (spec,) = (spec for spec in SPECS if spec.name == name)
    with fastproto.use_backend("triton"):
        evaluate(spec.op, spec.make(batch=(2,)))
        one_call = len(compiled)
        random.seed(0)
        for _ in range(40):
            sizes = {axis: random.choice([1, 5, 16, 17, 32]) for axis in spec.axes}
            evaluate(spec.op, spec.make({**sizes, "D": spec.sizes[0]["D"]}, (random.choice([1, 3, 16]),)))
        any_size = len(compiled)
        evaluate(spec.op, spec.make(dtype=torch.bfloat16, optional=False))
        evaluate(spec.op, spec.make(dtype=torch.float64))
    report = {
        "one_call": one_call,
        "any_size": any_size,
        "shared_memory": max(binary.metadata.shared for binary in compiled.values()),
        "tf32": any("tf32" in binary.asm["ptx"] for binary in compiled.values()),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
