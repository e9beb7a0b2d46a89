"""Warm starts and saved functions, in new processes that have no compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.usage.processes import PATIENCE

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="it cannot save functions")


def run(name, files, caches, has_compiler=True):
    settings = {"ACCEL_CACHE_DIR": caches / "accel", "TORCHINDUCTOR_CACHE_DIR": caches / "torch"}
    settings |= {} if has_compiler else {"CC": caches / "no-compiler", "PATH": caches}
    done = subprocess.run(
        [sys.executable, "-m", "tests.usage.deployed", name, files],
        env=os.environ | {name: str(value) for name, value in settings.items()},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("first")


@pytest.fixture(scope="module")
def first(folder):
    return run("first", folder, folder)


def test_a_warm_cache_and_shipped_files_need_no_compiler(first, folder, tmp_path):
    """In one test, so that parallel runs of the suite start the first process only once."""
    assert first["planned"] == 2 and first["traced"] == 1 and len(first["kernels"]) >= 2
    assert first["timed"] and all(first["timed"])
    untouched = {"planned": 0, "traced": 0, "kernels": first["kernels"]}

    warm = run("warm", folder, folder, has_compiler=False)
    assert warm["same"] == warm["more threads"] == untouched
    assert warm["kernels alone"] == untouched | {"planned": 2, "traced": 1}

    shipped = run("shipped", folder, tmp_path, has_compiler=False)
    assert shipped["frames"] == shipped["saved"]["planned"] == shipped["saved"]["traced"] == 0
    assert all(any("topk" in name for name in call) for call in shipped["saved"]["kernels"])
    assert shipped["artifacts"] == untouched


@pytest.mark.slow
def test_the_keys_cover_options_precision_and_rules(first, folder, tmp_path):
    seen = run("changed", folder, shutil.copytree(folder, tmp_path / "copy"))
    assert seen["option"]["planned"] == seen["precision"]["planned"] == 2
    assert seen["rule"]


@pytest.mark.slow
def test_other_targets_start_warm(tmp_path):
    cold, warm = (run("other_targets", tmp_path, tmp_path) for _ in range(2))
    for target, seen in cold.items():
        assert seen["kernels"] and warm[target] == seen | {"planned": 0, "traced": 0}


@pytest.mark.parametrize("path", ["lowering.py", "lowering/__init__.py"])
def test_a_module_of_the_users_named_lowering_is_named(path, tmp_path):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).touch()
    done = subprocess.run(
        [sys.executable, "-c", "import accel_backend"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert f"ImportError: the module named 'lowering' at {tmp_path / path} shadows" in done.stderr
