"""The vector functions and conversions of the headers, on every instruction set."""

import pytest
import torch

from tests.cpu.regimes import run
from tests.direct import capture, planned

FUNCTIONS = [torch.exp, torch.log, torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.cos]
FUNCTIONS += [torch.atan]
MOST_ULPS = 8


def compute(fn, *tensors):
    compiled = planned(capture(fn, tensors), tensors, "cpu")
    assert compiled.plan.launches and not compiled.fallbacks
    return compiled(*tensors)


def floats_of_every_size():
    patterns = torch.randint(-(2**31), 2**31, (200_000,)).int().view(torch.float32)
    edges = torch.tensor([0.0, -0.0, 1.0, torch.inf, -torch.inf, torch.nan, 88.7, 88.8, -103.9])
    return torch.cat([patterns, edges, torch.linspace(-20, 20, 100_003), torch.randn(9999) * 1e4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_within_a_few_ulps(dtype, instructions):
    x = floats_of_every_size().to(dtype)
    limits = torch.finfo(dtype)
    for function, got in zip(FUNCTIONS, compute(lambda x: [f(x) for f in FUNCTIONS], x)):
        want = function(x.double()).to(dtype)
        ulps = MOST_ULPS * limits.eps / 2
        torch.testing.assert_close(got, want, rtol=ulps, atol=limits.tiny, equal_nan=True)
        assert torch.equal(got.signbit()[x == 0], want.signbit()[x == 0]), function


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_widens_and_every_tie_rounds_to_even(half, instructions):
    every = torch.arange(-(2**15), 2**15).short().view(half)
    midpoints = ((every.double() + every.roll(1).double()) / 2).float()
    nearby = [midpoints.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    wide = torch.cat([midpoints, *nearby, floats_of_every_size()])
    run(lambda every, wide: (every.float(), wide.to(half)), [every, wide])


def test_a_long_sum_does_not_drift(instructions):
    x = torch.full((2, 3_000_000), 0.1)
    x[1, 5] = torch.inf
    (got,) = compute(lambda x: [x.sum(1)], x)
    torch.testing.assert_close(got, x.double().sum(1).float(), rtol=5e-6, atol=0)


def test_integer_division_rounds_down(instructions):
    x = torch.tensor([-(2**63), -8, -7, -1, 0, 1, 6, 7, 2**63 - 1])
    run(lambda x, y: (x // 7, x % 7, y // 7, y % 7), [x, x.clamp(-(2**31), 2**31 - 1).int()])


def test_powers_are_rounded_from_double_precision(instructions):
    x = floats_of_every_size()
    y = torch.cat([torch.randn(len(x) - 50_000) * 2, torch.randint(-9, 9, (50_000,))])
    x[-20_000:] = torch.randint(-12, 12, (20_000,))
    (got,) = compute(lambda x, y: [x**y], x, y)
    want = (x.double() ** y.double()).float()
    torch.testing.assert_close(got, want, rtol=2e-7, atol=2e-45, equal_nan=True)
    assert torch.equal(got[-20_000:][y[-20_000:] < 6], want[-20_000:][y[-20_000:] < 6])
