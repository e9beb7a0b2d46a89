"""Short kernels, kept as text. After a deliberate change, ACCEL_UPDATE_GOLDEN=1 rewrites them."""

import os
from pathlib import Path

import pytest
import torch

from tests.nki.kernels import explain

X = torch.zeros(128, 2048)
KERNELS = {
    "add": (lambda x, y: x + y, X[:, :512].clone(), X[:, :512].clone()),
    "add_tiled": (lambda x, y: x + y, X, X.clone()),
    "select": (lambda m, x, y: torch.where(m, x, y), X[0, :40] > 0, torch.ones(200, 40), X[0, :1]),
    "matmul": (lambda a, b: a.T @ b, torch.ones(200, 256).half(), torch.ones(200, 512).half()),
}


@pytest.mark.parametrize("name", KERNELS)
def test_source(name):
    (kernel,) = explain(*KERNELS[name]).kernels
    source = kernel.source[kernel.source.index("import nki") :]  # without this file's line numbers
    path = Path(__file__).with_name("golden") / f"{name}.txt"
    if os.environ.get("ACCEL_UPDATE_GOLDEN"):
        path.write_text(source)
    assert source == path.read_text()
