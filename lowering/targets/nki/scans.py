"""Scans: what the chip's instruction can do of them, and the routines that are printed."""

import math

import torch

from lowering.ir import Scan, Value, volume
from lowering.ir.scans import SCAN_OPS
from lowering.loops import Advance, Seed
from lowering.refusal import Refusal
from lowering.sizes import product
from lowering.targets.nki.code import Code, Shape, Tile
from lowering.targets.nki.floats import Floats
from lowering.targets.nki.instructions import Running, words
from lowering.targets.nki.integers import EXACT, Integers, Limbs
from lowering.targets.nki.text import call

_ROUTINES = {"mul": "running_product", "logaddexp": "running_logsumexp"}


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


def start(code: Code, scan: Scan, rows: Shape) -> Tile:
    """What each row has come to so far."""
    count = _routine(scan)[1]
    shape = rows | {scan.over[0]: count} if count > 1 else rows
    return code.filled("last", scan.dtype, shape, SCAN_OPS[scan.op].identity(scan.dtype))


def advance(code: Code, advance: Advance, source: Tile, seeds: dict[Seed, Tile]) -> Tile:
    scan, sequences = advance.result.value, advance.result.sequences
    assert isinstance(scan, Scan)
    along = code.shape(sequences, scan.over)
    rows = {axis: n for axis, n in code.shape(sequences).items() if axis not in along}
    last = seeds[advance.seed] if advance.seed else start(code, scan, rows)
    data = code.converted(source, source.dtype, rows | along)
    result = code.allocate("running", scan.dtype, rows | along)
    routine, count = _routine(scan)
    options = [str(scan.op == "maximum")] if routine == "running_extreme" else []
    counts = [(result, product(along.values())), (data, product(along.values())), (last, count)]
    widths = [(code.view(tile), n * words(scan.dtype)) for tile, n in counts]
    with code.each_group(rows, widths) as pieces:
        code(call(routine, *pieces, *options))
    return result


def _routine(scan: Scan) -> tuple[str, int]:
    """Its name, and how many numbers it carries for each row."""
    assert isinstance(scan, Running)
    if scan.op != "add":
        return _ROUTINES.get(scan.op, "running_extreme"), 1
    if not scan.dtype.is_floating_point:
        return "running_integer_sum", 1
    return ("running_count", 1) if scan.is_whole else ("running_sum", 2)
