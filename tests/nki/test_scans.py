"""Scans against eager, carried through tiles and rolled loops."""

import pytest

from tests.nki.kernels import (
    CONDITIONS,
    SOME_SLOW,
    awkward,
    check,
    conditions,
    slow_but,
    whole,
    wide,
)

SCANS = {
    "sums": lambda: (lambda x: (x.cumsum(1), (x > 0).cumsum(0)), awkward(130, 600)),
    "int64": lambda: (lambda x: (x.cumsum(1), x.sum(1), x.amax(1)), wide(3, 300)),
    "extremes": lambda: (lambda x: (x.cummax(-1).values, x.cummin(-1).values), awkward(3, 50, 60)),
    "products": lambda: (lambda x: x.cumprod(1), 1 + whole(130, 60) / 16),
    "logsumexp": lambda: (lambda x: x.logcumsumexp(1), 20 * awkward(130, 60)),
}


@pytest.mark.parametrize("condition", SOME_SLOW)
@pytest.mark.parametrize("name", slow_but(SCANS, "extremes", "logsumexp"))
def test_scan(name, condition):
    with conditions(**CONDITIONS[condition]):
        report = check(*SCANS[name]())
    assert any("tensor_tensor_scan" in kernel.source for kernel in report.kernels)
