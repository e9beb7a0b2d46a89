"""The package, installed away from the checkout, must carry its templates and headers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]

PROGRAM = """
import os, sys, torch

def fn(x, w):
    return (x @ w).topk(3)

inputs = torch.randn(5, 16), torch.randn(16, 40)
for target in ("cpu", "triton", "nki"):
    compiled = torch.compile(fn, backend="accel", options={"target": target, "strict": True})
    torch.testing.assert_close(compiled(*inputs), fn(*inputs))
for package in ("accel_backend", "lowering"):
    assert sys.modules[package].__file__.startswith(os.environ["PYTHONPATH"])
"""


def wheel(folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_runs_kernels_on_each_target(source, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, source(tmp_path)], check=True)
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=environment, check=True)
