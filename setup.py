"""Builds fastproto._cpu, the C++ kernels, and with FASTPROTO_BUILD_CUDA=1 fastproto._cuda. Neither needs PyTorch.

A failed C++ build leaves a working package that runs on the torch back end.
FASTPROTO_REQUIRE_NATIVE=1 makes the failure fatal instead.
"""

import os
import platform
import runpy
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE = Path("fastproto/csrc/cpu")
WITH_CUDA = os.environ.get("FASTPROTO_BUILD_CUDA") == "1"
LIBRARY = SOURCE / "library.cpp"
# Contraction is off so that only the FMAs written in the source are fused, whatever the compiler.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"]
# Python's own flags make signed overflow wrap, which costs the inner loops registers.
FLAGS += ["-fno-wrapv", "-fstrict-overflow"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * (
    os.environ.get("FASTPROTO_SANITIZE") == "1"
)
FLAGS += [*SANITIZERS, "-O1"] if SANITIZERS else []
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {"portable": ["-DVECTOR_BYTES=16"]}
MACROS: list[tuple[str, str | None]] = [("Py_LIMITED_API", "0x030A0000")]

# A universal macOS build compiles each file for Arm too, where the x86 flags are errors.
if platform.machine().lower() in ("x86_64", "amd64") and "universal" not in sysconfig.get_platform():
    INSTRUCTION_SETS["avx2"] = ["-DVECTOR_BYTES=32", *AVX2]
    INSTRUCTION_SETS["avx512"] = ["-DVECTOR_BYTES=64", *AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
    MACROS.append(("FASTPROTO_X86", None))


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext is not CUDA:
            return self.build_cpu(ext)
        build = runpy.run_path("fastproto/csrc/cuda/build.py")["build"]
        try:
            build(Path(self.get_ext_fullpath(ext.name)), Path(self.build_temp, "cuda"))
        except (RuntimeError, ValueError) as error:
            raise CompileError(str(error)) from None

    def build_cpu(self, ext: Extension) -> None:
        """Compiles the kernels once for each instruction set, and links them all into one module."""

        def compile_for(name: str) -> list[str]:
            return self.compiler.compile(
                [str(LIBRARY)],
                output_dir=os.path.join(self.build_temp, name),
                include_dirs=ext.include_dirs,
                extra_postargs=[*FLAGS, f"-DISA={name}", *INSTRUCTION_SETS[name]],
            )

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            ext.extra_objects = [path for paths in pool.map(compile_for, INSTRUCTION_SETS) for path in paths]
        super().build_extension(ext)


CPU = Extension(
    "fastproto._cpu",
    sources=sorted(str(path) for path in SOURCE.glob("runtime/*.cpp")),
    depends=sorted(map(str, [LIBRARY, *SOURCE.glob("*/*.h")])),
    include_dirs=[str(SOURCE)],
    define_macros=MACROS,
    extra_compile_args=FLAGS,
    extra_link_args=SANITIZERS,
    language="c++",
    py_limited_api=True,
    optional=os.environ.get("FASTPROTO_REQUIRE_NATIVE") != "1",
)
CUDA = Extension("fastproto._cuda", sources=[], py_limited_api=True)  # a plain C library, which ctypes loads

if WITH_CUDA and sys.platform != "linux":
    sys.exit("FASTPROTO_BUILD_CUDA=1: the CUDA extension builds on Linux only")

setup(
    # The C++ kernels use the vector types of GCC and Clang, which MSVC lacks.
    ext_modules=[CUDA] * WITH_CUDA + [CPU] * (sys.platform != "win32"),
    setup_requires=["ninja"] if WITH_CUDA and not shutil.which("ninja") else [],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
