import os

import pytest
import torch

TARGETS = ("ir", "ir-split", "cpu", "triton", "nki")


def pytest_addoption(parser):
    parser.addoption(
        "--target", action="append", choices=TARGETS, help="run the shared tests on this one only"
    )


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and not any(
        "target" in marker.args[0] for marker in metafunc.definition.iter_markers("parametrize")
    ):
        metafunc.parametrize("target", metafunc.config.getoption("target") or TARGETS)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    os.environ.setdefault("ACCEL_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
