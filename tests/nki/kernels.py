"""Compiles functions for the nki target, under the conditions that it has to be right in."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from accel_backend.nki.simulator import launch
from accel_backend.nki.simulator.modules import PACKAGE
from lowering.targets.nki import families, rolling
from tests import harness
from tests.nki.subset import check_subset

NAN, INF = float("nan"), float("inf")
CONDITIONS = {
    "plain": {},
    "tiled-trn1": {"chip": "trn1", "width": 24},
    "rolled-two-cores": {"chip": "trn3", "cores": 2, "width": 24, "most_unrolled": 60},
}
SOME_SLOW = [pytest.param(c, marks=[] if "rolled" in c else pytest.mark.slow) for c in CONDITIONS]


@contextlib.contextmanager
def conditions(chip="trn2", cores=1, width=None, most_unrolled=rolling.MOST_UNROLLED):
    """A narrow `width` and few unrolled instructions give small tensors the loops of large ones."""
    with (
        mock.patch.dict(os.environ, NEURON_PLATFORM_TARGET_OVERRIDE=chip),
        mock.patch.object(PACKAGE["nki"], "simulate", lambda kernel: launch.jit(kernel)[cores]),
        mock.patch.object(families, "WIDTHS", (width,) if width else families.WIDTHS),
        mock.patch.object(rolling, "MOST_UNROLLED", most_unrolled),
    ):
        yield


def check(fn, *args, **options):
    """Compares with eager, holds each kernel to NKI's subset, and returns the report."""
    report = harness.check(fn, args, target="nki", **options).report
    for kernel in report.kernels:
        check_subset(kernel.source)
    return report


def explain(fn, *args):
    return harness.explain(fn, *args, target="nki")


def whole(*shape, dtype=torch.float32):
    """Small whole numbers: they tie often, and their sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def slow_but(names, *quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


def wide(*shape, dtype=torch.int64):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, dtype=dtype)


def awkward(*shape):
    """Whole numbers, with NaN and infinities in some rows, and one row of nothing but -inf."""
    x = whole(*shape)
    rows = x.view(-1, shape[-1])
    for special in (NAN, INF, -INF, -0.0):
        is_chosen = (torch.rand(len(rows), 1) < 0.3) & (torch.rand(rows.shape) < 0.1)
        rows[is_chosen] = special
    rows[-1] = -INF if len(rows) > 1 else rows[-1]
    return x
