"""Prints the writes that leave part of a buffer as it was, and what it is filled with before."""

import torch

from lowering.ir import Buffer, Scatter
from lowering.ir.dtypes import Number, extremes
from lowering.ir.values import UNSET
from lowering.loops import Put, Var
from lowering.targets.nki import transfers
from lowering.targets.nki.chips import PARTITIONS
from lowering.targets.nki.code import Code, Tile
from lowering.targets.nki.collisions import bins_of, may_collide, scattered_axes
from lowering.targets.nki.instructions import Placing, stored_as, words
from lowering.targets.nki.regular import extent
from lowering.targets.nki.text import call, nki_type, text, written

_FILLED_AT_ONCE = 2048  # elements in each partition
_SPARE, _OWN = "spare", "own_copy"


def prepare(code: Code, scatter: Scatter) -> None:
    """Also fills where any start would do, since the simulator takes a gap for a fault."""
    buffer = scatter.buffer
    if scatter.start is not None and not isinstance(scatter, Placing):
        _fill(code, transfers.flat(code, buffer), buffer, scatter.start)
    if code.frame.layout.has_spare:
        size, dtype = extent(buffer) * words(buffer.dtype), nki_type(stored_as(buffer.dtype))
        with code.indented("if cores > 1:"):
            code(f"{_SPARE} = nl.ndarray(({size},), {dtype}, nl.shared_hbm)")
            _fill(code, _SPARE, buffer, _identity(scatter))
        code(f"{_OWN} = {_SPARE} if core == 1 else {transfers.flat(code, buffer)}")


def finish(code: Code, scatter: Scatter) -> None:
    if code.frame.layout.has_spare:
        memory = transfers.flat(code, scatter.buffer)
        with code.indented("if cores > 1:"):
            code(call("merge_spare", memory, _SPARE, _digits(scatter), f'"{scatter.combine}"'))


def put(code: Code, put: Put, tiles: dict[Var, Tile]) -> None:
    scatter, address, layout = put.scatter, put.window.address, code.frame.layout
    shape, picked_axes = code.shape(put.source.sequences), scattered_axes(scatter)
    picked = {axis: n for axis, n in shape.items() if axis in picked_axes}
    run = {axis: n for axis, n in shape.items() if axis not in picked}
    values = code.view(code.converted(tiles[put.source], scatter.dtype, picked | run))
    memory = _OWN if layout.has_spare else transfers.flat(code, scatter.buffer)
    pattern = transfers.indirect_pattern(code, scatter.buffer, address, run)
    if bins := bins_of(scatter, layout.partition):
        ((found, stride),) = address.lookups.items()
        chosen = code.allocate("bins", torch.float32, picked)
        code.issue("tensor_copy", chosen.name, code.view(tiles[found].spread_along(picked), picked))
        _skip_unwanted(code, put, chosen, tiles)
        with code.framed(partitions=PARTITIONS):
            first = transfers.count(code, "first", address, {}, words(scatter.dtype))
        places = text(pattern[1:]), first.name, str(stride * words(scatter.dtype)), str(bins)
        with code.first_core_only():
            return code(call("tally", memory, *places, chosen.name, values, _digits(scatter)))
    offsets = transfers.looked_up(code, scatter.buffer, address, picked, tiles)
    _skip_unwanted(code, put, offsets, tiles)
    options = {"may_repeat": str(may_collide(scatter, layout.partition, picked))}
    if scatter.combine:
        options |= {"digits": _digits(scatter), "op": f'"{scatter.combine}"'}
    with code.first_core_only():
        routine = "combine" if scatter.combine else "put"
        code(call(routine, memory, text(pattern), offsets.name, values, **options))


def _fill(code: Code, memory: str, buffer: Buffer, number: Number) -> None:
    tile, count, number = (
        code.name("filling"),
        words(buffer.dtype),
        0 if number is UNSET else number,
    )
    width = min(_FILLED_AT_ONCE, -(-extent(buffer) // PARTITIONS)) * count
    code(f"{tile} = nl.ndarray(({PARTITIONS}, {width}), {nki_type(stored_as(buffer.dtype))})")
    if count == 1:
        code.issue("memset", *written(tile, buffer.dtype, number))
    else:
        for at, word in enumerate(torch.tensor([number]).view(torch.int32).tolist()):
            code.issue("memset", f"{tile}[:, {at}::2]", str(word))
    code(call("fill", memory, tile))


def _skip_unwanted(code: Code, put: Put, places: Tile, tiles: dict[Var, Tile]) -> None:
    if put.when:
        when = code.view(code.converted(tiles[put.when], torch.uint8), places.shape)
        nowhere = written(places.name, places.dtype, -1)
        code.issue("tensor_copy_predicated", *nowhere, when, reverse_pred="True")


def _digits(scatter: Scatter) -> str:
    return str(0 if scatter.dtype.is_floating_point else scatter.dtype.itemsize // 2)


def _identity(scatter: Scatter) -> Number:
    if scatter.combine in ("maximum", "minimum"):
        return extremes(scatter.dtype)[scatter.combine == "minimum"]
    zero = -0.0 if scatter.dtype.is_floating_point else 0  # which leaves either zero as it is
    return 1 if scatter.combine == "mul" else zero
