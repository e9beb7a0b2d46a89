"""Scans: what the chip's instruction can do of them, and the routines that are printed."""

import math

import torch

from lowering.ir import Scan, Value, volume
from lowering.ir.scans import SCAN_OPS
from lowering.loops import Advance, Seed
from lowering.refusal import Refusal
from lowering.sizes import as_python, product, symbol
from lowering.targets.nki.code import Code, Shape, Tile
from lowering.targets.nki.floats import Floats
from lowering.targets.nki.instructions import Running, words
from lowering.targets.nki.integers import EXACT, Integers, Limbs
from lowering.targets.nki.text import call

_ROUTINES = {
    "add": ("running_sum",),
    "mul": ("running_product",),
    "maximum": ("running_extreme", "True"),
    "minimum": ("running_extreme", "False"),
    "logaddexp": ("running_logsumexp",),
}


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
        return (i.f.bounded(Running(scan.over, i.as_float(x), scan.op, torch.float32), *ends),)
    if scan.op != "add":
        raise Refusal("the chip computes this scan in float32, which is exact only up to 2**24")
    dtype = torch.int32 if max(-low, high) < 2**31 else scan.dtype
    limits = torch.iinfo(dtype)
    if low < limits.min or high > limits.max:
        low, high = limits.min, limits.max
    return i.unpack(i.f.intern(Running(scan.over, i.pack(x, dtype), "add", dtype)), low, high)


def start(code: Code, scan: Scan, rows: Shape) -> Tile:
    """What each row has come to so far."""
    return code.filled("last", scan.dtype, rows, SCAN_OPS[scan.op].identity(scan.dtype))


def advance(code: Code, advance: Advance, source: Tile, seeds: dict[Seed, Tile]) -> Tile:
    scan, sequences = advance.result.value, advance.result.sequences
    assert isinstance(scan, Scan)
    along = code.shape(sequences, scan.over)
    rows = {axis: n for axis, n in code.shape(sequences).items() if axis not in along}
    last = seeds[advance.seed] if advance.seed else start(code, scan, rows)
    data = code.converted(source, source.dtype, rows | along)
    result = code.allocate("running", scan.dtype, rows | along)
    routine, *options = _ROUTINES[scan.op]
    if not scan.dtype.is_floating_point:
        routine = "running_integer_sum"
    views = [code.view(tile) for tile in (result, data, last)]
    if not rows:
        code(call(routine, *views, *options))
        return result
    length, one = product(along.values()) * words(scan.dtype), words(scan.dtype)
    with code.indented(f"for group in range({as_python(product(rows.values()))}):"):
        pieces = (
            f"{view}[:, nl.ds({as_python(symbol('group') * n)}, {as_python(n)})]"
            for view, n in zip(views, (length, length, one), strict=True)
        )
        code(call(routine, *pieces, *options))
    return result
