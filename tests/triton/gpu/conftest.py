"""These tests run on the stand-in GPU, in a process that test_standin.py starts."""

import pytest

from tests.standin_gpu import build, device

collect_ignore_glob = [] if build.is_preloaded() else ["test_*.py"]


@pytest.fixture(autouse=True)
def no_faults():
    """An address out of bounds or a race in shared memory fails the test that caused it."""
    device.launches()
    yield
    assert device.take_error() == 0
