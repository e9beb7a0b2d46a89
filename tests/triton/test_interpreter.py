"""The interpreter behaves as a GPU does, and catches what a GPU would let pass."""

import pytest
import torch
import triton
import triton.language as tl

from accel_backend.runtime.triton.blueprint import Parameter
from accel_backend.runtime.triton.compat.compiler import compile_for
from accel_backend.runtime.triton.compat.interpreter import Interpreter


@triton.jit
def copy(source, target, shift, count):
    lane = tl.arange(0, 1024)
    tl.store(target + lane, tl.load(source + lane + shift, lane < min(count, 1024)))


@triton.jit
def square(source, target, PRECISION: tl.constexpr):
    place = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(source + place)
    tl.store(target + place, tl.dot(x, x, input_precision=PRECISION))


@pytest.mark.parametrize(
    "types", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_bfloat16_is_converted_as_in_eager(types):
    source = (torch.randn(1024) * torch.logspace(-44, 38, 1024)).to(types[0])
    target = torch.empty(1024, dtype=types[1])
    Interpreter(copy)[(1,)](source, target, 0, 1024)
    assert torch.equal(target, source.to(types[1]))


def test_products_of_bfloat16_and_tf32():
    x, result = torch.randn(16, 16), torch.empty(16, 16)
    Interpreter(square)[(1,)](x.bfloat16(), result, "ieee")
    torch.testing.assert_close(result, x.bfloat16().float() @ x.bfloat16().float())
    Interpreter(square)[(1,)](x, result, "tf32")
    assert 1e-4 < (result - x @ x).abs().max() < 1e-1


@pytest.mark.parametrize(
    ("shift", "room", "kind"), [(1, 1024, "load"), (-1, 1024, "load"), (0, 1023, "store")]
)
def test_an_access_out_of_bounds_is_caught(shift, room, kind):
    with pytest.raises(AssertionError, match=f"a {kind} of copy is out of bounds"):
        Interpreter(copy)[(1,)](torch.zeros(1024), torch.zeros(room), shift, 1024)


def test_a_masked_lane_is_not_zero():
    target = torch.zeros(1024)
    Interpreter(copy)[(1,)](torch.ones(1000), target, 0, 1000)
    assert (target[:1000] == 1).all() and target[1000:].isnan().all()


@triton.jit
def flag(source, target):
    lane = tl.arange(0, 4)
    tl.store(target + lane, (tl.load(source) > 0) & (lane < 2))


def test_a_compared_scalar_is_a_boolean():
    target = torch.zeros(4, dtype=torch.bool)
    Interpreter(flag)[(1,)](torch.ones(1), target)
    assert target.tolist() == [True, True, False, False]


def test_an_interpreted_kernel_still_compiles():
    Interpreter(copy)[(1,)](torch.ones(1024), torch.ones(1024), 0, 1024)
    pointer, size = Parameter(torch.float32, True, True), Parameter(torch.int32, False, False)
    compiled = compile_for(copy, [pointer, pointer, size, size], {}, "sm_90")
    assert "ld.global" in compiled.asm["ptx"]
