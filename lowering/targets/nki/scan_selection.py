"""Instruction selection for scans, which the chip computes in float32."""

import math

import torch

from lowering.ir import Scan, Value, volume
from lowering.refusal import Refusal
from lowering.targets.nki.floats import Floats
from lowering.targets.nki.instructions import Running
from lowering.targets.nki.integers import EXACT, Integers, Limbs


def float_scan(f: Floats, scan: Scan, x: Value) -> Value:
    """Maxima are undefined on NaN, so a second scan says where one has been met."""

    def running(op: str, source: Value) -> Value:
        return f.intern(Running(scan.over, source, op, torch.float32))

    if scan.op in ("add", "mul") or x in f.bounds:
        return running(scan.op, x)
    is_nan = f.apply("not_equal", x, x)
    has_met_nan = f.apply("greater", running("maximum", is_nan), 0)
    return f.where(has_met_nan, math.nan, running(scan.op, f.where(is_nan, 0, x)))


def integer_scan(i: Integers, scan: Scan, x: Limbs) -> Limbs:
    low, high = i.span(x)
    if scan.op == "add":
        low, high = (min(low, low * volume(scan.over)), max(high, high * volume(scan.over)))
    is_closed = scan.op != "mul" or max(-low, high) <= 1
    if is_closed and max(-low, high) <= EXACT:
        ends = (min(low, -high), max(high, -low)) if scan.op == "mul" and low < 0 else (low, high)
        return (
            i.f.bounded(Running(scan.over, i.as_float(x), scan.op, torch.float32, True), *ends),
        )
    if scan.op != "add":
        raise Refusal("the chip computes this scan in float32, which is exact only up to 2**24")
    dtype = torch.int32 if max(-low, high) < 2**31 else scan.dtype
    limits = torch.iinfo(dtype)
    if low < limits.min or high > limits.max:
        low, high = limits.min, limits.max
    return i.unpack(i.f.intern(Running(scan.over, i.pack(x, dtype), "add", dtype)), low, high)
