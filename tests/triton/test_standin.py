"""Runs the tests in gpu/ on the stand-in GPU, which a process must load before it loads torch."""

import subprocess
import sys

import pytest

from tests.standin_gpu.build import obstacle

PARTS = {
    "regimes": ["tests/triton/gpu/test_regimes.py"],
    "runtime": ["tests/triton/gpu", "--ignore=tests/triton/gpu/test_regimes.py"],
}


@pytest.mark.parametrize("part", PARTS)
def test_on_the_standin_gpu(part, pytestconfig):
    if reason := obstacle():
        pytest.skip(reason)
    command = [sys.executable, "-m", "tests.standin_gpu", "-m", "pytest", "-q", *PARTS[part]]
    command += ["--slow"] if pytestconfig.getoption("slow") else []
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
