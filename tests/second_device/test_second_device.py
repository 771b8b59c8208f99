"""Runs the tests on the stand-in device in a process of their own, since a device cannot be unregistered."""

from pathlib import Path

import pytest

from tests.support.backends import python


@pytest.mark.kernels
def test_on_the_stand_in_device():
    files = sorted(Path(__file__).parent.glob("on_device_*.py"))
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
