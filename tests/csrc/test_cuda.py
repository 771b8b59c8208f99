"""The CUDA extension without a GPU: its build, its fall-backs, and its kernels in emulation."""

import re
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import torch

import fastproto
from fastproto import backends
from fastproto.backends import cuda
from fastproto.csrc.cuda import build
from fastproto.diagnostics.accuracy import worst
from fastproto.diagnostics.cases import SPECS
from fastproto.diagnostics.info import describe
from tests.support import emulation
from tests.support.accuracy import check, label
from tests.support.backends import python, running_on

pytestmark = pytest.mark.kernels

OPS = {spec.name: spec for spec in SPECS}


@pytest.fixture
def emulated():
    emulation.skip_unless_buildable()
    with pytest.MonkeyPatch.context() as patch:
        emulation.install(patch)
        yield patch
    backends.pick.cache_clear()
    backends.stand_in.cache_clear()


@pytest.mark.parametrize(
    ("name", "sizes", "batch"),
    [
        ("weighted_sqdist", {"Q": 66, "N": 67, "D": 35}, [(70,), (), (70,)]),
        ("weighted_sqdist", {"Q": 3, "N": 700, "D": 5}, [(), (), ()]),
        ("instance_scores", {"Q": 35, "N": 11, "K": 3, "D": 9}, [(133,), (133,)]),
        ("attended_sqdist", {"Q": 300, "N": 2, "K": 19, "D": 5}, [()] * 5),
        ("attended_sqdist", {"Q": 2, "N": 9, "K": 2, "D": 520}, [()] * 5),
        ("multi_cross_scores", {"Q": 34, "N": 13, "K": 5, "D": 5, "H": 66}, [()] * 4),
        ("multi_cross_scores", {"Q": 2, "N": 600, "K": 2, "D": 3, "H": 2}, [()] * 4),
        ("cross_attention", {"A": 3, "B": 300, "D": 5}, [(3, 1), (1, 2), (3, 1), (1, 2)]),
        ("masked_max_avg_pool", {"T": 600, "D": 8}, [(), (17,)]),
        ("attention_pool", {"T": 600, "D": 6}, [(), (), (17,)]),
    ],
    ids=label,
)
@pytest.mark.slow
def test_emulated_large_tiles_and_sums_in_pieces(name, sizes, batch):
    with running_on("cuda-emulated"):
        check(OPS[name], OPS[name].make(sizes, batch))


@pytest.mark.slow
def test_the_table_under_address_sanitizer():
    emulation.skip_unless_buildable()
    emulation.path_of(sanitized=True)
    chosen = "emulated and (test_sizes or test_dtypes or random_shapes or in_pieces)"
    options = ["-q", "-s", "-x", "-p", "no:cacheprovider", "tests/ops/test_ops.py", __file__, "-k", chosen]
    done = python("-m", "pytest", *options, check=False, PYTEST_XDIST_WORKER=None, **emulation.sanitizer_environment())
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


def mutant(folder, header, old, new, sanitized):
    """The library, with a fault planted in its weighted distance."""
    for name in ("weighted_sqdist.cu", "pairwise.h", "tile.h"):
        shutil.copy(build.SOURCE / name, folder)
    text = (folder / header).read_text()
    assert text.count(old) == 1
    (folder / header).write_text(text.replace(old, new))
    rest = [x for x in emulation.path_of(sanitized).parent.glob("*.o") if x.stem != "weighted_sqdist"]
    return emulation.build(folder, [folder / "weighted_sqdist.cu"], sanitized, rest)


@pytest.mark.parametrize("barrier", ["the last panels have been read", "the new panels are whole"])
def test_a_removed_barrier_is_caught(emulated, tmp_path, barrier):
    spec = OPS["weighted_sqdist"]
    library = cuda.Library(str(mutant(tmp_path, "pairwise.h", f"__syncthreads();  // {barrier}", "", False)))
    emulation.install(emulated, library)
    with fastproto.use_backend("cuda"):
        assert worst(spec, spec.make(spec.sizes[2]))[0] > 1000


@pytest.mark.slow
def test_an_index_that_is_off_by_one_is_caught(tmp_path):
    """It reads one row too many, which changes no result."""
    emulation.skip_unless_buildable()
    library = mutant(tmp_path, "tile.h", "row + i * down < rows", "row + i * down <= rows", True)
    script = f"""
import pytest, torch, fastproto
from tests.support import emulation
emulation.install(pytest.MonkeyPatch(), fastproto.backends.cuda.Library({str(library)!r}))
with fastproto.use_backend("cuda"):
    fastproto.weighted_sqdist(torch.ones(7, 19), torch.ones(5, 19))
"""
    done = python("-c", script, check=False, **emulation.sanitizer_environment())
    assert "heap-buffer-overflow" in done.stderr


def test_a_failed_launch_is_an_error(emulated, tmp_path):
    old = "__syncthreads();  // the new panels are whole"
    library = mutant(tmp_path, "pairwise.h", old, "if (threadIdx.x < 32) __syncthreads();", False)
    emulation.install(emulated, cuda.Library(str(library)))
    message = "weighted_sqdist.forward failed: .* same barrier"
    with fastproto.use_backend("cuda"), pytest.raises(RuntimeError, match=message):
        fastproto.weighted_sqdist(torch.ones(7, 19), torch.ones(5, 19))


@pytest.mark.parametrize("other", ["triton", "torch"])
def test_what_it_lacks_falls_to_triton_or_torch(emulated, other):
    pytest.importorskip("triton")
    ran = []
    emulated.setattr(backends.triton, "obstacle", lambda _: None if other == "triton" else "it is missing")
    emulated.setattr(backends.triton, "forward", lambda launchers, *_: ran.append(launchers))
    backends.stand_in.cache_clear()
    x, launches = torch.ones(2, 3), emulation.variable("launches")
    with fastproto.use_backend("cuda"):
        before = launches.value
        fastproto.conv_max_pool(x, torch.ones(1, 3, 1))
        fastproto.masked_max_pool(x.double())
        fastproto.masked_max_pool(x[(None,) * 9])
        assert launches.value == before
        assert fastproto.masked_max_pool(x.expand(*[2] * 8, 2, 3)).unique().item() == 1
        assert launches.value == before + 1
    convolution = backends.triton.launchers("conv_max_pool", "conv_max_pool")
    pooling = backends.triton.launchers("masked_pool", "masked_max_pool")
    assert ran == ([convolution, pooling, pooling] if other == "triton" else [])
    lacks = "class_scores, conv_max_pool, maxsim, nearest_prototypes, segment_pool"
    assert f"leaves {lacks} and float64 to {other}" in describe()


def test_it_runs_where_triton_is_missing(emulated):
    emulated.setattr(backends.triton, "obstacle", lambda _: "it is missing")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [fastproto.backend_for("cuda") for _ in range(2)] == ["cuda"] * 2
    assert [str(x.message) for x in caught] == ["fastproto falls back from triton to its CUDA extension: it is missing"]


def test_architecture_lists():
    assert build.architectures("8.0;9.0+PTX Ada") == ["8.0", "9.0+PTX", "8.9+PTX"]
    codes = [flag.rpartition("=")[2] for flag in build.code_flags(["8.0", "9.0a", "12.0+PTX"])]
    assert codes == ["sm_80", "sm_90a", "sm_120", "compute_120"]
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST must be like .* 'sm_80'"):
        build.architectures("sm_80")


def setup_py(folder, **env):
    """Without the C++ kernels, whose failure is not fatal."""
    options = ["--quiet", "build_ext", "--build-lib", folder, "--build-temp", folder / "objects"]
    env = {"FASTPROTO_BUILD_CUDA": "1", "FASTPROTO_REQUIRE_NATIVE": None, "CC": "absent", "CXX": "absent", **env}
    return python("setup.py", *options, check=False, **env)


def test_a_missing_nvcc_is_fatal(tmp_path):
    done = setup_py(tmp_path, CUDA_HOME=str(tmp_path))
    assert done.returncode != 0
    assert "error: FASTPROTO_BUILD_CUDA=1 needs the nvcc" in done.stderr


@pytest.mark.skipif(build.find_nvcc() is None, reason="there is no nvcc")
@pytest.mark.slow
def test_it_builds_for_sm_80_and_sm_90_without_spills(tmp_path):
    done = setup_py(tmp_path, TORCH_CUDA_ARCH_LIST="8.0;9.0")
    assert done.returncode == 0, done.stderr
    (path,) = Path(tmp_path, "fastproto").glob("_cuda*.so")
    library = cuda.Library(str(path))
    assert len(library.kernels) == 14
    assert [library.runs_on(x) for x in [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0)]] == [False, True, True, True, False]
    cuobjdump = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    usage = subprocess.check_output([cuobjdump, "-res-usage", path], text=True)
    assert set(re.findall(r"arch = (\w+)", usage)) == {"sm_80", "sm_90"}
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
