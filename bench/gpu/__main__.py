"""Builds, tests and benchmarks everything on this machine's GPU, in parts. It installs nothing and needs no network."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from bench.gpu.options import ROOT, add_place_options, parse
from fastproto.csrc.cuda.build import find_nvcc
from fastproto.diagnostics.processes import workers

PYTHON = sys.executable
# Named, so that tests which download a model are not even imported.
OP_TESTS = [
    "tests/ops/test_ops.py",
    *(f"tests/ops/test_{path.stem}.py" for path in sorted(ROOT.glob("fastproto/kernels/*.py"))),
]
OP_TESTS = [name for name in OP_TESTS if (ROOT / name).exists()]
OTHER_TESTS = [
    "tests/ops/test_gpu.py",
    "tests/ops/test_pytorch.py",
    "tests/compat",
    "tests/kernels/test_triton_training.py",
]


class Part(NamedTuple):
    command: list[str]
    env: dict[str, str] = {}  # noqa: RUF012
    table: bool = False  # its standard output is a result


def parts(out: Path, rehearse: bool) -> dict[str, Part]:
    """A rehearsal runs the same commands on the emulation, the interpreter and the CPU."""
    triton, cuda = ("triton-interpreter", "cuda-emulated") if rehearse else ("triton-gpu", "cuda-gpu")
    capabilities = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())] or [(9, 0)]
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or " ".join(f"{a}.{b}" for a, b in capabilities)

    def pytest(files: list[str], chosen: str, processes: int = workers()) -> list[str]:
        return [PYTHON, "-m", "pytest", "-q", "--tb=short", f"-n{processes}", *files, "-k", chosen]

    def sanitized(tool: str, chosen: str, *options: str) -> Part:
        nvcc = find_nvcc()
        program = shutil.which("compute-sanitizer") or str(Path(nvcc or "").with_name("compute-sanitizer"))
        prefix = [] if rehearse else [program, "--tool", tool, "--error-exitcode", "1", *options]
        # PyTorch's allocator would hide an overrun inside one of its own blocks.
        tests = pytest(OP_TESTS[:1], f"({chosen}) and (test_sizes or far_from)", 0)
        return Part([*prefix, *tests], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    def bench(module: str, name: str, *options: str, backend: str = "") -> tuple[str, Part]:
        where = ["--devices", "cpu", "--visits=1"] if rehearse else ["--devices", "cuda"]
        few = ["--ops", "attention_pool"] if module == "bench" else ["--models", "proto", "--baseline-share=0.001"]
        command = [PYTHON, "-m", module, *where, *few * rehearse, *options, "--json", str(out / f"{name}.json")]
        return name, Part(command, {"FASTPROTO_BACKEND": "" if rehearse else backend}, table=True)

    def timed(module: str, *few: str) -> Part:
        options = ["--out", str(out), *(["--rehearse", *few] if rehearse else [])]
        return Part([PYTHON, "-m", f"bench.gpu.{module}", *options], table=True)

    build = {"FASTPROTO_REQUIRE_NATIVE": "1", "TORCH_CUDA_ARCH_LIST": architectures}
    own_kernels = ("--kernel-name", "kns=fastproto")
    return {
        "first": timed("first", "--ops", "attention_pool", "--models", "proto", "--no-compile"),
        "sweep": timed("sweep", "--rows", "distances_query_gradient", "--features", "2"),
        "build": Part([PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"], build),
        "check": Part([PYTHON, "-m", "fastproto", "check"], table=True),
        "test-cuda": Part(pytest(OP_TESTS, cuda)),
        "test-triton": Part(pytest(OP_TESTS, f"{triton} and not random_shapes")),
        "test-triton-random": Part(pytest(OP_TESTS, f"{triton} and random_shapes")),
        "test-pytorch": Part(pytest(OTHER_TESTS, "attention_pool or gpu" if rehearse else "gpu")),
        "memcheck": sanitized("memcheck", f"{cuda} or {triton}"),
        "racecheck": sanitized("racecheck", cuda, *own_kernels),
        "synccheck": sanitized("synccheck", cuda, *own_kernels),
    } | dict(
        [
            bench("bench", "ops-large", "--sizes", "large", backend="triton"),
            bench("bench", "ops-small", "--sizes", "5-way", "20-way", "--no-compile", backend="triton"),
            bench("bench", "ops-extension", "--sizes", "5-way", "20-way", "large", "--no-compile", backend="cuda"),
            bench("bench.models", "models-training", "--work", "training", "--no-compile"),
            bench("bench.models", "models-evaluation", "--work", "evaluation", "--no-compile"),
        ]
    )


def run(name: str, part: Part, out: Path) -> bool:
    log = out / f"{name}.log"
    started = time.monotonic()
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(PYTHON).parent)])
    env = {**os.environ, "PATH": path, "FASTPROTO_BUILD_CUDA": "1", "HF_HUB_OFFLINE": "1", **part.env}
    with log.open("w") as errors, (out / f"{name}.md").open("w") if part.table else open(os.devnull, "w") as table:
        try:
            output = table if part.table else errors
            failed = subprocess.run(part.command, cwd=ROOT, env=env, stdout=output, stderr=errors).returncode != 0
        except OSError as error:
            failed = True
            print(error, file=errors)
    print(f"{name:<20}{'FAIL' if failed else 'pass':<6}{time.monotonic() - started:4.0f} s", flush=True)
    if name == "first":  # a run that is cut short later has still shown its figures
        print((out / "first.md").read_text(), flush=True)
    if failed:
        print(*log.read_text(errors="replace").splitlines()[-30:], f"(all of it is in {log})", sep="\n", flush=True)
    return not failed


def main() -> int:
    names = list(parts(Path(), rehearse=True))
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    add_place_options(parser)
    args = parse(parser)
    out = args.out.resolve()
    passed = []
    for name, part in parts(out, args.rehearse).items():
        if name in args.parts:
            passed.append(run(name, part, out))
            archive = shutil.make_archive(str(out), "gztar", out)
    print(f"{sum(passed)} of {len(passed)} parts passed; the logs and tables are in {args.out}, and in {archive}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
