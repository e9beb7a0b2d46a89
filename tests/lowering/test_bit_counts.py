import pytest
import torch

from lowering.ir import Map
from tests.direct import capture, planned
from tests.quantised import bytes_of, count_by_halves

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def by_bits(x):
    return sum((x >> place) & 1 for place in range(8))


def by_masks(x):
    return sum(((x & 1 << place) != 0).int() for place in range(8))


def by_division(x):
    return sum(x // 2**place % 2 for place in range(8))


def by_folding(x):
    x = (x & 0x55555555) + ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F
    x = x + (x >> 8)
    return (x + (x >> 16)) & 0x3F


def with_a_carry(x):
    """Two counts of up to 4 are added in nibbles, but a mask of 7 drops a total of 8."""
    x = x - ((x >> 1) & 0x55)
    x = (x & 0x33) + ((x >> 2) & 0x33)
    return (x + (x >> 4)) & 7


def with_the_sign(x):
    """The last shift of a signed number brings in ones."""
    return sum((x >> place) & 1 for place in range(3)) + (x >> 7)


def operators(fn, dtype):
    """Of its kernel, which must give eager's results."""
    x = torch.cat([torch.arange(-128, 256).to(dtype), bytes_of(200, dtype=dtype)])
    compiled = planned(capture(lambda x: [fn(x)], [x]), [x], "ir")
    assert torch.equal(compiled(x)[0], fn(x))
    (launch,) = compiled.plan.launches
    return {value.op for value in launch.program.kernel.values if isinstance(value, Map)}


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        *((count_by_halves, dtype) for dtype in INTEGERS),
        *((fn, torch.uint8) for fn in (by_bits, by_masks, by_division)),
        (by_bits, torch.int64),
        (by_folding, torch.int32),
        (by_folding, torch.int64),
    ],
)
def test_a_count_is_found(fn, dtype):
    assert operators(fn, dtype) - {"and"} == {"popcount"}


@pytest.mark.parametrize(
    ("fn", "dtype"), [(with_a_carry, torch.uint8), (with_the_sign, torch.int8)]
)
def test_what_only_looks_like_a_count_is_kept(fn, dtype):
    assert "popcount" not in operators(fn, dtype)
