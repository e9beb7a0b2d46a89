"""`nki_runtime` runs a test on our simulator, and on AWS's too where `nki` is installed."""

import importlib
import importlib.util
import itertools

import pytest

from accel_backend.nki import simulated


def sdk_is_installed():
    """The package named nki on PyPI is a placeholder, which has no `simulate`."""
    return bool(importlib.util.find_spec("nki")) and hasattr(__import__("nki"), "simulate")


class Runtime:
    """Loads and runs kernels with whichever `nki` is importable."""

    def __init__(self, folder):
        self.paths = (folder / f"kernel_{number}.py" for number in itertools.count())

    def load(self, source):
        """The module for `source`. It is a real file, since the SDK parses kernels."""
        path = next(self.paths)
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def run(self, kernel, *args):
        return importlib.import_module("nki").simulate(kernel)(*args)


@pytest.fixture
def chip():
    """Parametrize a test on `chip` to run it for another one."""
    return "trn2"


@pytest.fixture(params=["simulator", "sdk"] if sdk_is_installed() else ["simulator"])
def nki_runtime(request, chip, tmp_path, monkeypatch):
    if request.param == "sdk":
        monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", chip)
        yield Runtime(tmp_path)
    else:
        with simulated(chip):
            yield Runtime(tmp_path)
