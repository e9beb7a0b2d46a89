"""The operators that the chip lacks, or defines otherwise than eager, over their edge cases."""

import pytest
import torch

from tests.nki.kernels import INF, NAN, check, conditions

MAGNITUDES = [0, 1e-45, 1e-39, 1e-30, 3e-10, 0.3, 0.5, 1, 1.5, 2.5, 7, 2**23 - 0.5, 2**23 + 1, 1e12]
MAGNITUDES += [3e38, INF, NAN]
FLOATS = torch.tensor([sign * x for x in MAGNITUDES for sign in (1.0, -1.0)])
INTEGER_TYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def edges(dtype):
    limits = torch.iinfo(dtype)
    near = [2**bits + step for bits in (0, 7, 15, 16, 24, 31, 32, 48) for step in (-1, 0, 1)]
    numbers = {limits.min, limits.max, *near, *(-n for n in near)}
    return torch.tensor(sorted(n for n in numbers if limits.min <= n <= limits.max), dtype=dtype)


def compiled(fn):
    return torch.compile(fn, backend="accel", options={"target": "nki"})


def test_rounding_keeps_the_sign_of_zero():
    def fn(x):
        rounded = x.round(), x.floor(), x.ceil(), x.trunc(), -x
        return rounded, [1 / each > 0 for each in rounded]

    check(fn, FLOATS, exact=True)


@pytest.mark.parametrize("op", [torch.log, torch.sqrt, torch.rsqrt])
def test_activations_outside_their_valid_range(op):
    check(lambda x: op(x), FLOATS)
    torch.testing.assert_close(
        compiled(lambda x: op(x))(FLOATS), op(FLOATS), rtol=1e-6, atol=0, equal_nan=True
    )


def test_nan_wins_maximum_and_minimum():
    def fn(x, y):
        return torch.maximum(x, y), torch.minimum(x, y), x.relu(), x.clamp(-1, 2)

    check(fn, FLOATS[:, None], FLOATS, exact=True)


def test_division_of_extreme_values():
    def fn(x, y):
        return x / y, x / 1e-40, x / 0.0

    for got, want in zip(compiled(fn)(FLOATS[:, None], FLOATS), fn(FLOATS[:, None], FLOATS)):
        torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-44, equal_nan=True)
    check(fn, FLOATS[:3, None], FLOATS[:3])


def test_a_quotient_that_is_rounded_or_compared_is_eagers():
    def fn(x, y):
        return (x / y).floor(), (x / y).round(), (x / 7).int(), x / y == 3

    y = torch.cat([torch.arange(1.0, 100), torch.rand(29)])[:, None]
    check(fn, y * torch.arange(-100, 100) / 2, y, exact=True)


def test_casts_from_floats():
    x = torch.tensor([-70000.7, -300.5, -128.9, -1.5, -0.5, 0.0, 0.9, 2.5, 127.9, 255.5, 2.0**30])
    check(lambda x: [x.to(t) for t in (*INTEGER_TYPES[:4], torch.bool, torch.half)], x, exact=True)


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_integers_are_exact_and_wrap(dtype):
    def fn(x, y):
        arithmetic = x + y, x - y, -x, x.abs(), torch.maximum(x, y), torch.where(x < y, x, 100)
        casts = [x.to(other) for other in (*INTEGER_TYPES, torch.bool)]
        return arithmetic, casts, x == y, x >= y, x > 5, x & y, x | 6, x ^ y, ~x

    check(fn, edges(dtype)[:, None], edges(dtype), exact=True)


@pytest.mark.parametrize("width", [None, 16])
def test_stages_of_int32(width):
    def fn(x):
        return x.topk(9), x.topk(2, largest=False), x.amax(1), x.amin(0), x.sum(1), x * 3, x.float()

    numbers = edges(torch.int32)
    with conditions(width=width):
        check(fn, numbers[torch.randint(len(numbers), (40, 50))], exact=True)


def test_arithmetic_on_positions():
    def fn(x):
        index = x.topk(5).indices
        return index // 7, index % 7, (index - 150) // 16, index * 2**22, -index * 1000 % 13

    check(fn, torch.randn(9, 300), exact=True, eager={"aten.mul"})


def test_counts_past_float32():
    check(lambda x: torch.arange(2**24 - 9, 2**24 + 91) + x, torch.ones(100).int(), exact=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_wide_integers_are_divided_by_a_number(dtype):
    check(lambda x: (x // 3, x % 1000, x // 128_256, x % 2**20), edges(dtype), exact=True)


def test_a_float_becomes_an_int64():
    finite = FLOATS[FLOATS.abs() < 2**63]
    check(lambda x: x.long(), torch.cat([finite, torch.tensor([-(2.0**63), 2.0**62])]), exact=True)


def test_the_best_of_int64_and_its_place():
    x = edges(torch.int64)[torch.randint(20, (3, 40))]
    check(lambda x: (x.max(1), x.topk(1, largest=False)), x, exact=True)
