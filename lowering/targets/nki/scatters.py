"""Prints the writes that leave part of a buffer as it was, and what it is filled with before."""

import torch

from lowering.ir import Buffer, Scatter
from lowering.ir.dtypes import Number
from lowering.loops import Put, Var
from lowering.sizes import product
from lowering.targets.nki import transfers
from lowering.targets.nki.chips import PARTITIONS
from lowering.targets.nki.code import Code, Tile
from lowering.targets.nki.instructions import stored_as, words
from lowering.targets.nki.regular import extent, scattered_axes
from lowering.targets.nki.text import call, nki_type, text, written

_FILLED_AT_ONCE = 2048  # elements in each partition


def fill(code: Code, name: str, buffer: Buffer, number: Number) -> None:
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
    offsets = transfers.looked_up(code, scatter.buffer, address, picked, tiles)
    if put.when:
        when = code.converted(tiles[put.when], torch.uint8)
        skip = offsets.name, "-1", code.view(when, picked)
        code.issue("tensor_copy_predicated", *skip, reverse_pred="True")
    if code.frame.is_doubled:
        with code.indented("if nl.program_id(0) > 0:  # the first core does the same work"):
            code.issue("memset", offsets.name, "-1")
    values = code.view(code.converted(tiles[put.source], scatter.dtype, picked | run))
    memory = transfers.flat(name, scatter.buffer)
    pattern = text(transfers.indirect_pattern(code, scatter.buffer, address, run))
    may_repeat = code.frame.layout.partition in scatter.over and code.frame.partitions != 1
    routine, options = _routine(scatter)
    views = [(offsets.name, 1), (values, product(run.values()) * words(scatter.dtype))]
    with code.each_group(picked, views) as (column, piece):
        code(call(routine, memory, pattern, column, piece, may_repeat=str(may_repeat), **options))


def _routine(scatter: Scatter) -> tuple[str, dict[str, str]]:
    if not scatter.combine:
        return "put", {}
    digits = 0 if scatter.dtype.is_floating_point else scatter.dtype.itemsize // 2
    if scatter.combine == "add":
        return "accumulate", {"digits": str(digits)}
    return "combine", {"digits": str(digits), "op": f'"{scatter.combine}"'}
