"""Builds the CUDA library with nvcc and ninja. It needs neither a GPU nor PyTorch."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
# The names that PyTorch also accepts in TORCH_CUDA_ARCH_LIST.
NAMED = {"Turing": "7.5+PTX", "Ampere": "8.0 8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX"}
NAMED["Blackwell"] = "10.0 12.0+PTX"
# With -fmad=false only the FMAs written in the source are fused. Lines let compute-sanitizer name a fault's place.
FLAGS = ["-std=c++17", "-O3", "-fmad=false", "-lineinfo", "-Xcompiler=-fPIC,-fvisibility=hidden"]


def architectures(text: str) -> list[str]:
    """Such as ["8.0", "9.0+PTX"], from a list in the form of TORCH_CUDA_ARCH_LIST."""
    words = text.replace(";", " ").split() or DEFAULT_ARCHITECTURES.split()
    found = [item for word in words for item in NAMED.get(word, word).split()]
    for item in found:
        if not re.fullmatch(r"\d{1,2}\.\d[af]?(\+PTX)?", item):
            raise ValueError(f"TORCH_CUDA_ARCH_LIST must be like '8.0;9.0+PTX', and holds {item!r}")
    return list(dict.fromkeys(found))


def code_flags(wanted: list[str]) -> list[str]:
    flags = []
    for item in wanted:
        number = item.removesuffix("+PTX").replace(".", "")
        kinds = ["sm", "compute"] if item.endswith("+PTX") else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return list(dict.fromkeys(flags))


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [f"{home}/bin"] if home else [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def run_ninja(compiler: list[str], linker: list[str], sources: list[Path], library: Path, folder: Path) -> None:
    """Compiles what has changed since the last build in `folder`."""
    ninja = shutil.which("ninja")
    if ninja is None:
        raise RuntimeError("the CUDA extension is built with ninja, which is not on the PATH; run `pip install ninja`")

    def path(x: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(x.resolve()))

    compile_line, link_line = (shlex.join(words).replace("$", "$$") for words in (compiler, linker))
    lines = [f"rule compile\n  command = {compile_line} -MD -MF $out.d -c $in -o $out\n  depfile = $out.d"]
    lines += [f"rule link\n  command = {link_line} -shared $in -o $out"]
    objects = [path(x) if x.suffix == ".o" else f"{x.stem}.o" for x in sources]
    lines += [f"build {x.stem}.o: compile {path(x)}" for x in sources if x.suffix != ".o"]
    lines += [f"build {path(library)}: link {' '.join(objects)}"]
    for parent in (folder, library.parent):
        parent.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    done = subprocess.run([ninja, *jobs], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"the CUDA extension did not build:\n{done.stdout}")


def build(library: Path, folder: Path) -> None:
    nvcc = find_nvcc()
    if nvcc is None:
        raise RuntimeError("FASTPROTO_BUILD_CUDA=1 needs the nvcc of CUDA 12 or newer on the PATH, or in CUDA_HOME")
    wanted = architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    compiler = [nvcc, *code_flags(wanted), *FLAGS, f'-DFASTPROTO_ARCHITECTURES="{"/".join(wanted)}"']
    # The runtime is linked statically and hidden, so it cannot be confused with PyTorch's, of whatever version.
    linker = [nvcc, *code_flags(wanted), "-Xlinker=--exclude-libs,ALL"]
    run_ninja(compiler, linker, sorted(SOURCE.glob("*.cu")), library, folder)
