"""Operators that Triton lacks, or defines otherwise than eager."""

import triton
import triton.language as tl


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def floor_divide(a, positive):
    return a // positive - (a % positive < 0).to(a.dtype)


@triton.jit
def remainder(a, positive):
    truncated = a % positive
    return tl.where(truncated < 0, truncated + positive, truncated)


@triton.jit
def in_range(index, size, mask):
    inside = (index >= 0) & (index < size)
    tl.device_assert(inside, "index out of range", mask=mask)
    return tl.where(inside, index, 0)


@triton.jit
def take(rows, places):
    """The places in lanes that do not exist are arbitrary, so all are kept within the row."""
    return tl.gather(rows, places & (rows.shape[1] - 1), 1)


@triton.jit
def integer_product(left, right, TYPE: tl.constexpr):
    return tl.sum(left.to(TYPE)[:, :, None] * right.to(TYPE)[None, :, :], 1)
