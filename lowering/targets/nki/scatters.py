"""Prints the writes that leave part of a buffer as it was, and what it is filled with before."""

import torch

from lowering.ir import Scatter
from lowering.ir.values import UNSET
from lowering.loops import Put, Var
from lowering.sizes import product
from lowering.targets.nki import transfers
from lowering.targets.nki.chips import PARTITIONS
from lowering.targets.nki.code import Code, Tile
from lowering.targets.nki.collisions import bins_of, may_collide, scattered_axes
from lowering.targets.nki.instructions import stored_as, words
from lowering.targets.nki.regular import extent
from lowering.targets.nki.text import call, nki_type, text, written

_FILLED_AT_ONCE = 2048  # elements in each partition


def fill(code: Code, name: str, scatter: Scatter) -> None:
    """Also where any start would do, since the simulator takes a gap in a result for a fault."""
    assert scatter.start is not None
    buffer, number = scatter.buffer, 0 if scatter.start is UNSET else scatter.start
    tile, count = code.name("filling"), words(buffer.dtype)
    width = min(_FILLED_AT_ONCE, -(-extent(buffer) // PARTITIONS)) * count
    code(f"{tile} = nl.ndarray(({PARTITIONS}, {width}), {nki_type(stored_as(buffer.dtype))})")
    if count == 1:
        code.issue("memset", *written(tile, buffer.dtype, number))
    else:
        for at, word in enumerate(torch.tensor([number]).view(torch.int32).tolist()):
            code.issue("memset", f"{tile}[:, {at}::2]", str(word))
    code(call("fill", transfers.flat(name, buffer), tile))


def put(code: Code, put: Put, name: str, tiles: dict[Var, Tile]) -> None:
    """Each column of offsets takes transfers of its own, which run in order."""
    scatter, address = put.scatter, put.window.address
    shape, picked_axes = code.shape(put.source.sequences), scattered_axes(scatter)
    picked = {axis: n for axis, n in shape.items() if axis in picked_axes}
    run = {axis: n for axis, n in shape.items() if axis not in picked}
    values = code.view(code.converted(tiles[put.source], scatter.dtype, picked | run))
    memory, partition = transfers.flat(name, scatter.buffer), code.frame.layout.partition
    pattern = transfers.indirect_pattern(code, scatter.buffer, address, run)
    routine, options = _routine(scatter)
    if bins := bins_of(scatter, partition):
        ((found, stride),) = address.lookups.items()
        chosen = code.allocate("bins", torch.float32, picked)
        code.issue("tensor_copy", chosen.name, code.view(tiles[found].spread_along(picked), picked))
        _skip_unwanted(code, put, chosen, tiles)
        with code.framed(partitions=PARTITIONS):
            first = transfers.count(code, "first", address, {}, words(scatter.dtype))
        places = text(pattern[1:]), first.name, str(stride * words(scatter.dtype)), str(bins)
        with code.first_core_only():
            return code(call("tally", memory, *places, chosen.name, values, **options))
    offsets = transfers.looked_up(code, scatter.buffer, address, picked, tiles)
    _skip_unwanted(code, put, offsets, tiles)
    options["may_repeat"] = str(may_collide(scatter, partition) and code.frame.partitions != 1)
    views = [(offsets.name, 1), (values, product(run.values()) * words(scatter.dtype))]
    with code.first_core_only(), code.each_group(picked, views) as (column, piece):
        code(call(routine, memory, text(pattern), column, piece, **options))


def _skip_unwanted(code: Code, put: Put, places: Tile, tiles: dict[Var, Tile]) -> None:
    if put.when:
        when = code.view(code.converted(tiles[put.when], torch.uint8), places.shape)
        nowhere = written(places.name, places.dtype, -1)
        code.issue("tensor_copy_predicated", *nowhere, when, reverse_pred="True")


def _routine(scatter: Scatter) -> tuple[str, dict[str, str]]:
    if not scatter.combine:
        return "put", {}
    digits = 0 if scatter.dtype.is_floating_point else scatter.dtype.itemsize // 2
    if scatter.combine == "add":
        return "accumulate", {"digits": str(digits)}
    return "combine", {"digits": str(digits), "op": f'"{scatter.combine}"'}
