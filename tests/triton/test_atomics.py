"""Under `torch.use_deterministic_algorithms`, the order of the programs does not show."""

import pytest
import torch

from accel_backend.runtime.triton.compat.interpreter import Interpreter
from tests.harness import check, explain
from tests.triton.regimes import INF, NAN


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def arguments(dtype=torch.float32):
    scales = 10.0 ** torch.linspace(-44, 30, 20)
    x, new = (torch.randn(rows, 20, dtype=dtype) * scales for rows in (200, 300))
    at = torch.randint(5, 40, (300,))
    at[:8] = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
    new[:8, 7] = torch.tensor([INF, INF, -INF, 1, INF, -INF, NAN, -INF])
    return x, at, new


def added(x, at, new):
    return x.index_add(0, at, new)


def replaced(x, at, new):
    return x.scatter(0, at[:, None].expand_as(new), new)


@pytest.mark.parametrize("fn", [added, pytest.param(replaced, marks=pytest.mark.slow)])
def test_programs_may_run_in_any_order(fn, monkeypatch):
    inputs, run = arguments(), Interpreter.run
    function = torch.compile(fn, backend="accel", options={"target": "triton", "strict": True})
    forwards = function(*inputs)
    monkeypatch.setattr(Interpreter, "run", lambda self, order, args: run(self, order[::-1], args))
    torch.testing.assert_close(function(*inputs), forwards, rtol=0, atol=0, equal_nan=True)
    x, at, new = inputs
    exact = fn(x.double(), at, new.double()).float()
    scale = new.nan_to_num(0, 0, 0).abs().amax(0).double()
    torch.testing.assert_close(forwards / scale, exact / scale, rtol=0, atol=1e-6, equal_nan=True)
    assert not explain(fn, *inputs, target="triton").fallbacks


@pytest.mark.slow
def test_a_sum_into_zeros():
    _, at, new = arguments()
    check(lambda at, new: new.new_zeros(200, 20).index_add(0, at, new), (at, new), target="triton")


def test_float64_is_left_to_eager():
    (fallback,) = explain(added, *arguments(torch.float64), target="triton").fallbacks
    assert "too few digits" in fallback.reason
