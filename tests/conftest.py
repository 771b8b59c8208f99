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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Resolves `slow_on`, and puts the longest files first, so that no process is left with one at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_triton", "test_cuda", "test_native", "test_tutorial"))
    for item in items:
        for mark in list(item.iter_markers("slow_on")):
            if any(isinstance(value, str) and value in mark.args for value in item.callspec.params.values()):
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
