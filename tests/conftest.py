import os
import sys
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# A test of a Triton kernel must run that kernel, even a wrong one. The tests of the first-use check switch it on.
os.environ["FASTPROTO_CHECK"] = "off"

torch.backends.cudnn.allow_tf32 = False  # the tolerances are those of float32

pytest.register_assert_rewrite("tests.support.accuracy", "tests.support.backends")

from tests.support.backends import ALL, FAST, running_on  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
)
settings.load_profile("seeded")

# These compile, start processes, or run a GPU's kernels on the CPU.
LENGTHY_FILES = {"test_triton", "test_tiles", "test_grids", "test_triton_training", "test_cuda", "test_native"}
LENGTHY_FILES |= {"test_bench", "test_gpu_bench", "test_install", "test_check", "test_backends", "test_schedule"}
LENGTHY_WORDS = ["interpreter", "emulated", "compile", "two_processes", "kill_9", "json_is_one_object"]
# These are large, or draw many cases.
LENGTHY_WORDS += ["large", "random_shapes", "long_batch", "opcheck", "export", "memory_at", "it_learns", "waits"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest go first, so that no process is left with one at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_triton", "test_cuda", "test_native"))
    for item in items:
        if item.path.stem in LENGTHY_FILES or any(word in item.name for word in LENGTHY_WORDS):
            item.add_marker(pytest.mark.lengthy)
        # test_dtypes also checks the interpreter's gradients in float64.
        if "interpreter" in item.name and item.originalname in ("test_opcheck", "test_gradcheck_and_gradgradcheck"):
            item.add_marker(pytest.mark.slow)
        if "emulated" in item.name and "random_shapes" in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FASTPROTO_CACHE", str(tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex))


@pytest.fixture(params=ALL)
def device(request):
    """Runs the test once on every back end and instruction set, and gives the device for its tensors."""
    with running_on(request.param) as device:
        yield device


@pytest.fixture(params=FAST)
def fast_device(request):
    """As `device`, without the Triton interpreter, for tests that are too large for it."""
    with running_on(request.param) as device:
        yield device


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and undoes it."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared():
    path = Path(__file__).parents[2] / "shared"
    if not path.is_dir():
        pytest.skip("the real data sets and the published models' outputs are not beside this checkout")
    return path
