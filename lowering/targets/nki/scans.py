"""Prints scans, as calls of the library."""

from lowering.ir import Scan
from lowering.ir.scans import SCAN_OPS
from lowering.loops import Advance, Seed
from lowering.sizes import product
from lowering.targets.nki.code import Code, Shape, Tile
from lowering.targets.nki.instructions import Running, words
from lowering.targets.nki.text import call

_ROUTINES = {"mul": "running_product", "logaddexp": "running_logsumexp"}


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
