"""Huge, tiny and cancelling values: a rewrite keeps the range and digits of what is written."""

import pytest
import torch
import torch.nn.functional as F

from lowering.rules import RULES
from tests.casekit import difference
from tests.direct import capture, planned
from tests.harness import check

INF, NAN = torch.inf, torch.nan
FLOAT32 = torch.finfo(torch.float32)
EDGES = [0.0, 1e-45, 1e-38, 1e-9, 0.3, 0.99999, 1, 1.5, 4, 7.25, 1e7 + 1, 3e38, INF, NAN]


def in_kernels(fn, *tensors, target):
    compiled = planned(capture(fn, tensors), tensors, target)
    assert compiled.plan.launches and not compiled.fallbacks, compiled
    return compiled(*tensors)


def assert_relatively_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-5, atol=2e-45, equal_nan=True)


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.float32], ids=str)
def test_dynamic_integers_that_outgrow_a_type(dtype, target):
    def fn(x, n):
        return x + n, x * n, x < n, x == n, x // n, x % n

    x = torch.tensor([-100, -56, 7, 50, 100], dtype=dtype)
    calls = [(x, n) for n in (7, 200, 2**31 + 7, 2**40 + 7)]
    assert check(fn, *calls, target=target, exact=True, dynamic=True, eager=None).ran


@pytest.mark.quick_on("cpu", "nki")
def test_a_running_sum_keeps_terms_that_cancel_and_sums_that_overflow(target):
    x = torch.rand(2, 60)
    x[0, 0], x[0, 33] = 1e7, -1e7
    x[1, -3:] = torch.tensor([3e38, 3e38, -3e38])
    compiled = planned(capture(lambda x: [x.cumsum(1)], [x]), [x], target)
    assert not compiled.fallbacks
    want = x.cumsum(1)
    if target == "nki":  # which has no float64 to come back from infinity with
        want[1, -1] = torch.inf
    assert_relatively_close(compiled(x), [want])


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("order", [1, 2])
def test_cosines_of_huge_and_tiny_vectors(order, target):
    def fn(q, c):
        unit = F.normalize(c, order).T
        return [F.normalize(q, order) @ unit, q[1:] @ unit]

    queries = torch.rand(5, 16) * torch.tensor([[1], [1e30], [1e-25], [1e18], [1e-40]])
    corpus = torch.rand(6, 16) * torch.tensor([[1], [1e15], [1e30], [1e-20], [1e-14], [0]])
    queries[0], corpus[0] = FLOAT32.max, FLOAT32.min
    got = in_kernels(fn, queries, corpus, target=target)
    torch.testing.assert_close(got, fn(queries, corpus), rtol=1e-5, atol=FLOAT32.tiny)


def test_distances_whose_squared_norms_nearly_overflow():
    x, y = torch.tensor([[1.4e19, 0]]).repeat(30, 1), torch.tensor([[7e18, 1.2e19]]).repeat(2, 1)
    got = in_kernels(lambda x, y: [torch.cdist(x, y)], x, y, target="ir")
    assert_relatively_close(got, [torch.cdist(x, y)])


@pytest.mark.quick_on("cpu")
def test_functions_that_are_built_from_others(target):
    def fn(x):
        return [x.expm1(), x.log1p(), x.atanh(), F.elu(x), x.lerp(x / 2, 1.0)]

    x = torch.tensor([EDGES, [-each for each in EDGES]])
    got = in_kernels(fn, x, target=target)
    assert_relatively_close(got, fn(x))
    assert got[0][0, 1] == x[0, 1]  # the smallest subnormal number


@pytest.mark.quick_on("cpu", "nki")
def test_powers_and_angles_of_every_pair_of_edges(target):
    def fn(x, y):
        return [x**y, x**1.5, x**-3, 0.999**y, (x * y).atan()]

    y = torch.tensor([sign * each for each in (*EDGES, 3, 10) for sign in (1.0, -1.0)])
    got, want = in_kernels(fn, y[:, None], y, target=target), fn(y[:, None], y)
    assert_relatively_close(got, want)
    assert (got[0].signbit() == want[0].signbit())[want[0] == 0].all()


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_remainders_of_any_floats_are_exact(dtype, target):
    if target == "nki":
        pytest.skip("the chip has no exact remainder")

    def fn(x, y):
        return [x.fmod(y), x % y, x // y, x % 0.1, x // -2.5]

    sizes = (0, 1e-9, 0.1, 0.3, 1, 1.5, 7.25, 1e7 + 1, 1e20, INF, NAN)  # no quotient overflows
    y = torch.tensor([sign * each for each in sizes for sign in (1.0, -1.0)], dtype=dtype)
    got = in_kernels(fn, y[:, None], y, target=target)
    assert not difference(got, fn(y[:, None], y), exact=True)


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_floats_divided_by_a_power_of_two_are_eagers_bit_for_bit(dtype, target):
    def fn(x):
        return [x % 1, x % 4.0, x // 1, x // 4.0]

    x = torch.tensor([EDGES, [-each for each in EDGES]]).to(dtype)
    for got, want in zip(in_kernels(fn, x, target=target), fn(x), strict=True):
        assert not difference([got], [want], exact=True)
        assert (got.signbit() == want.signbit())[want == 0].all()


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_shifts_up_to_the_sign_bit(dtype, target):
    limits = torch.iinfo(dtype)

    def fn(x, places):
        amounts = 0, 3, limits.bits - 2, limits.bits - 1, limits.bits, places
        return [y for n in amounts for y in (x << n, x >> n)] + [(x & 127) >> (places & 7)]

    x = torch.tensor([limits.min, limits.min + 1, 0, 1, 77, limits.max], dtype=dtype)[:, None]
    places = torch.arange(-2, limits.bits + 2).to(dtype)
    assert not difference(in_kernels(fn, x, places, target=target), fn(x, places))


@pytest.mark.quick_on("cpu")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_population_count(dtype, target, monkeypatch):
    """ATen has no such operator, so another stands for it."""
    monkeypatch.setitem(RULES, torch.ops.aten.neg.default, lambda b, x: x.apply("popcount"))
    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min, -1, 0, 1, limits.max], dtype=dtype)
    x = torch.cat([edges, torch.randint(limits.min, limits.max, (99,), dtype=dtype)])
    for got, each in zip(in_kernels(lambda x: [-x, -(x & 255)], x, target=target), (x, x & 255)):
        assert got.tolist() == [(n % 2**limits.bits).bit_count() for n in each.tolist()]


@pytest.mark.quick_on("nki")
def test_python_floats_that_change_between_calls(target):
    def fn(x, temperature, floor):
        return (x / temperature).softmax(-1), x > 1 - floor

    x = torch.tensor([[0.1, 0.25, -3.0, 1 - 0.7]])
    calls = (x, 0.5, 0.9), (x, 0.6, 0.7), (x, 2.0, 0.75)
    assert len(check(fn, *calls, target=target, dynamic=None).plans) == 2
