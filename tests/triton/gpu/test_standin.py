"""The stand-in finds the faults that it is there to find, and has the instructions of atomics."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tests.standin_gpu import device

ILLEGAL_ADDRESS = 700


@triton.jit
def shifted_copy(source, target, shift):
    lane = tl.arange(0, 32)
    tl.store(target + lane, tl.load(source + lane + shift))


@triton.jit
def total(source, target):
    tl.store(target, tl.sum(tl.load(source + tl.arange(0, 128))))


@triton.jit
def scatter(values, places, sums, maxima):
    lane = tl.arange(0, 128)
    value, place = tl.load(values + lane), tl.load(places + lane)
    tl.atomic_add(sums + place, value)
    tl.atomic_max(maxima + place, value)


def test_an_address_out_of_bounds_is_a_fault():
    x = torch.zeros(32, device="cuda")
    shifted_copy[1,](x, x, 1 << 45)
    assert device.take_error() == ILLEGAL_ADDRESS


def test_a_missing_barrier_is_a_race(tmp_path, capfd):
    x = torch.ones(128, device="cuda")
    code = total[1,](x, x).asm["ptx"]
    assert x[0] == 128 and "bar.sync" in code
    (broken := tmp_path / "total.ptx").write_text(re.sub(r"bar\.sync.*", "", code))
    total[1,](x, x, ir_override=str(broken))
    assert device.take_error() and "a race in" in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_atomics(dtype):
    values, places = torch.randint(-99, 99, [128]).to(dtype), torch.randint(5, [128])
    start = torch.full([5], -99, dtype=dtype)
    sums, maxima = start.cuda(), start.cuda()
    scatter[1,](values.cuda(), places.cuda(), sums, maxima)
    assert torch.equal(sums.cpu(), start.index_add(0, places, values))
    assert torch.equal(maxima.cpu(), start.scatter_reduce(0, places, values, "amax"))
