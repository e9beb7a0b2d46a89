"""Operators that Triton lacks, or defines otherwise than eager."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def mul(a, b):
    return a * b


@triton.jit
def logaddexp(a, b):
    high, low = maximum(a, b), minimum(a, b)
    gap = tl.where(high == low, 0, low - high)  # as two like infinities have no difference
    return high + libdevice.log1p(libdevice.exp(gap))


@triton.jit
def floor_divide(a, positive):
    return a // positive - (a % positive < 0).to(tl.int32)


@triton.jit
def remainder(a, positive):
    truncated = a % positive
    return tl.where(truncated < 0, truncated + positive, truncated)


@triton.jit
def popcount(x):
    ones = word_popcount(x.to(tl.uint32))
    if x.dtype.primitive_bitwidth == 64:
        ones += word_popcount((x >> 32).to(tl.uint32))
    return ones.to(x.dtype)


@triton.jit
def word_popcount(x):
    """LLVM knows this idiom, and makes it one instruction on either maker's GPUs."""
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def in_range(index, size, mask):
    inside = (index >= 0) & (index < size)
    tl.device_assert(inside, "index out of range", mask=mask)
    return tl.where(inside, index, 0)


@triton.jit
def take(rows, places):
    """Flat, because Triton fails to compile some gathers in two dimensions.

    The places in lanes that do not exist are arbitrary, so all are kept within their row.
    """
    flat = tl.arange(0, rows.shape[0])[:, None] * rows.shape[1] + (places & (rows.shape[1] - 1))
    taken = tl.gather(tl.reshape(rows, [rows.numel]), tl.reshape(flat, [flat.numel]), 0)
    return tl.reshape(taken, flat.shape)


@triton.jit
def integer_product(left, right, TYPE: tl.constexpr):
    return tl.sum(left.to(TYPE)[:, :, None] * right.to(TYPE)[None, :, :], 1)
