import os

import pytest
import torch
import torch._functorch.config

from accel_backend.runtime.cpu import processor

pytest_plugins = ["tests.triton.plugin"]

TARGETS = ("ir", "loops", "cpu", "triton", "nki")


def pytest_addoption(parser):
    parser.addoption(
        "--target", action="append", choices=TARGETS, help="run the shared tests on this one only"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--graphs", type=int, default=10_000, help="random graphs for a slow run")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out unless --slow is given")
    config.addinivalue_line("markers", "quick_on(*targets): slow on the others, unless asked for")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and not any(
        "target" in marker.args[0] for marker in metafunc.definition.iter_markers("parametrize")
    ):
        marker = metafunc.definition.get_closest_marker("quick_on")
        quick = marker.args if marker else TARGETS
        default = [pytest.param(t, marks=() if t in quick else pytest.mark.slow) for t in TARGETS]
        metafunc.parametrize("target", metafunc.config.getoption("target") or default)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    os.environ.setdefault("ACCEL_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("graphs"))


@pytest.fixture(scope="session", autouse=True)
def graphs_are_traced_and_planned_afresh():
    """Tests change what the keys of those caches do not cover. test_deployment.py turns them on."""
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    """Which products go to torch's library depends on the processor's maker."""
    monkeypatch.setattr(processor, "_library_types", lambda instructions: frozenset())


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
