"""Products whose factors are transposed on chip, grouped and integer products, and chains."""

import operator

import pytest
import torch
import torch.nn.functional as F

from tests.nki.kernels import CONDITIONS, INF, NAN, SOME_SLOW, check, conditions, whole, wide


def gathered_rows():
    return (lambda x, w, i: x[i] @ w), whole(50, 140), whole(140, 40), torch.randint(50, (130,))


def gathered_columns():
    def fn(x, w, i):
        return (x @ w[i].T).amax(1)

    return fn, whole(5, 140), whole(50, 140), torch.randint(50, (150,))


def int8_weights():
    def fn(x, w, steps):
        return F.linear(x, w.to(x.dtype)) * steps

    return fn, whole(9, 200, dtype=torch.bfloat16), whole(135, 200).char(), whole(135).bfloat16()


def depth_of_two_axes():
    def fn(x, w, steps):
        return F.linear(x, (w.float() * steps).flatten(1))

    return fn, whole(6, 160), whole(133, 5, 32).char(), whole(133, 5, 1)


def experts_in_any_order():
    def fn(x, w, chosen, tokens, weights):
        return (x[tokens, None] @ w[chosen]).squeeze(1) * weights

    w = whole(5, 140, 60)
    w[1, 0, 0], w[2, 1, 1] = NAN, INF  # which only their own rows may show
    rows = torch.randint(5, (150,)), torch.randint(40, (150,))
    return fn, whole(40, 140), w, *rows, whole(150, 1)


def experts_by_offsets():
    def fn(x, w, ends):
        return torch._grouped_mm(x, w.mT, ends)

    ends = torch.tensor([3, 3, 140, 260], dtype=torch.int32)
    return fn, whole(260, 32).bfloat16(), whole(4, 48, 32).bfloat16(), ends


PROGRAMS = [
    *(gathered_rows, gathered_columns, int8_weights, depth_of_two_axes),
    *(experts_in_any_order, experts_by_offsets),
]


@pytest.mark.parametrize("condition", SOME_SLOW)
@pytest.mark.parametrize("program", PROGRAMS)
def test_equals_eager(program, condition):
    with conditions(**CONDITIONS[condition]):
        kernels = check(*program(), exact=True).kernels
    routine = "keep_chosen" if "experts" in program.__name__ else "turn_into"
    (kernel,) = (each for each in kernels if routine in each.source)
    assert kernel.inspect("trn1").estimated_seconds > 0


def test_both_cores_meet_the_experts_in_an_odd_number_of_tiles():
    tensors = whole(248, 2), whole(10, 300, 2), torch.randint(10, (248,))
    with conditions(cores=2):
        (kernel,) = check(lambda x, w, e: x[:, None] @ w[e].mT, *tensors, exact=True).kernels
    assert "axis r1: 300 in tiles of 100" in kernel.source


@pytest.mark.parametrize("condition", SOME_SLOW)
def test_integer_sums_beyond_float32_are_exact(condition):
    left, right = torch.randint(100, 128, (2, 24, 2200), dtype=torch.int8)
    with conditions(**CONDITIONS[condition]):
        (kernel,) = check(lambda a, b: torch._int_mm(a, b.T), left, right, exact=True).kernels
    assert "integer_matmul" in kernel.source


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(operator.xor, torch.int64), (operator.and_, torch.uint8), (operator.or_, torch.int32)],
)
def test_a_count_of_bits_is_a_product(op, dtype):
    def tricks(queries, codes):
        x, ones = op(queries[:, None], codes), (2 ** (8 * dtype.itemsize) - 1) // 255
        x = x - ((x >> 1) & 0x55 * ones)
        x = (x & 0x33 * ones) + ((x >> 2) & 0x33 * ones)
        x = (x + (x >> 4)) & 0x0F * ones
        return (x * ones >> 8 * dtype.itemsize - 8).sum(-1)

    (kernel,) = check(tricks, wide(5, 3, dtype=dtype), wide(9, 3, dtype=dtype), exact=True).kernels
    assert "nc_matmul" in kernel.source


@pytest.mark.parametrize("condition", SOME_SLOW)
def test_attention_skips_the_tiles_that_a_window_rules_out(condition):
    def fn(q, k, v):
        behind = torch.arange(150)[:, None] - torch.arange(150)
        return (q @ k.mT).masked_fill((behind < 0) | (behind > 20), -INF).softmax(-1) @ v

    with conditions(**CONDITIONS[condition] | {"width": 32}):
        (kernel,) = check(fn, *torch.randn(3, 2, 150, 16)).kernels
    assert "turn_into(stationary" in kernel.source
    assert "rolled" in condition or "min(150, r1_size + r1_tile)" in kernel.source


def test_a_half_product_is_rounded_before_it_goes_to_memory():
    operands = (whole(rows, 8, dtype=torch.bfloat16) for rows in (6, 1100))
    report = check(lambda x, w: (x @ w.T).softmax(1), *operands)
    assert report.intermediate_bytes == 2 * 6 * 1100
