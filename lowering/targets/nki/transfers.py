"""Loads, stores and counts, printed from their addresses."""

from collections.abc import Mapping

import torch

from lowering.ir import Buffer, Load, Store
from lowering.loops import Address, Fetch, Var, Write
from lowering.schedule import Level
from lowering.sizes import Size, as_python, normal, product
from lowering.targets.nki.code import Code, Shape, Tile
from lowering.targets.nki.instructions import words
from lowering.targets.nki.regular import extent
from lowering.targets.nki.text import Pattern, call, merged, text


def load(code: Code, fetch: Fetch, tiles: Mapping[Var, Tile]) -> Tile:
    value, address = fetch.result.value, fetch.window.address
    assert isinstance(value, Load)
    shape = code.shape(fetch.result.sequences)
    if address.lookups:
        return _load_indirectly(code, value.buffer, address, shape, tiles)
    tile = code.allocate(f"{code.buffers[value.buffer]}_tile", value.dtype, shape)
    if (spacing := code.frame.layout.spacing(value)) > 1:
        *outer, last = shape
        span = normal((shape[last] - 1) * spacing + 1)
        runs = _steps(code, address, {axis: shape[axis] for axis in outer}, 1)
        window = _window(code, value.buffer, address, [runs[0], *merged([*runs[1:], (1, span)])])
        code(call("load_spaced", tile.name, window, as_python(shape[last]), str(spacing)))
    else:
        window, is_transposed = source(code, fetch)
        code(call("load_transposed" if is_transposed else "nisa.dma_copy", tile.name, window))
    return tile


def source(code: Code, fetch: Fetch) -> tuple[str, bool]:
    """The window that a direct load reads, and whether that is its tile's transpose."""
    value, address = fetch.result.value, fetch.window.address
    assert isinstance(value, Load)
    across, *along = _pattern(code, address, code.shape(fetch.result.sequences), words(value.dtype))
    is_transposed = code.frame.layout.is_transposed(value)
    pattern = [*along, across] if is_transposed else [across, *along]
    return _window(code, value.buffer, address, pattern), is_transposed


def store(code: Code, write: Write, tile: Tile) -> None:
    place, address = write.window.place, write.window.address
    buffer = place.memory
    assert isinstance(buffer, Buffer)
    across, *along = _pattern(code, address, tile.shape, words(buffer.dtype))
    access = Store(buffer, place.index, write.source.value)
    if len(along) == 1 and code.frame.layout.is_transposed(access):
        target = _window(code, buffer, address, [*along, across])
        code(call("store_transposed", target, code.view(tile)))
    else:
        target = _window(code, buffer, address, [across, *along])
        code.issue("dma_copy", target, code.view(tile))


def count(code: Code, stem: str, address: Address, shape: Shape, scale: int = 1) -> Tile:
    """A tile of the address's numbers, without its lookups."""
    tile = code.allocate(stem, torch.int32, shape)
    across, *along = _steps(code, address, shape, scale)
    start, counters = _start(code, address, scale)
    options = {"offset": start, "channel_multiplier": across[0]}
    given = {name: as_python(size) for name, size in options.items() if size != 0}
    code.issue("iota", tile.name, text(merged(along)), **given)
    for counter, stride in counters.items():
        _add_multiple(code, tile, Tile(counter, torch.int32, {}, None), stride)
    return tile


def looked_up(
    code: Code, buffer: Buffer, address: Address, shape: Shape, tiles: Mapping[Var, Tile]
) -> Tile:
    """The offsets of an indirect transfer, in words."""
    scale = words(buffer.dtype)
    offsets = count(code, "offsets", address, shape, scale)
    for found, stride in address.lookups.items():
        _add_multiple(code, offsets, tiles[found], stride * scale)
    return offsets


def indirect_pattern(code: Code, buffer: Buffer, address: Address, run: Shape) -> Pattern:
    """Of what is transferred at each offset."""
    return [(1, code.frame.partitions), *_pattern(code, address, run, words(buffer.dtype))[1:]]


def flat(code: Code, buffer: Buffer) -> str:
    """A run-time offset counts in steps of the tensor's first dimension."""
    return f"{code.buffers[buffer]}.reshape(({extent(buffer) * words(buffer.dtype)},))"


def _load_indirectly(
    code: Code, buffer: Buffer, address: Address, shape: Shape, tiles: Mapping[Var, Tile]
) -> Tile:
    """One transfer takes one offset for each partition, so there is one for each column of them."""
    varying = {axis for found in address.lookups for axis in found.axes}
    picked = {axis: n for axis, n in shape.items() if axis in varying}
    run = {axis: n for axis, n in shape.items() if axis not in varying}
    offsets = looked_up(code, buffer, address, picked, tiles)
    tile = code.allocate(f"{code.buffers[buffer]}_tile", buffer.dtype, picked | run)
    pattern = text(indirect_pattern(code, buffer, address, run))
    views = [(offsets.name, 1), (tile.name, product(run.values()) * words(buffer.dtype))]
    with code.each_group(picked, views) as (column, piece):
        source = call(f"{flat(code, buffer)}.ap", pattern, vector_offset=column)
        code.issue("dma_copy", piece, source)
    return tile


def _add_multiple(code: Code, total: Tile, term: Tile, stride: Size) -> None:
    """A term of an address does not move along the axes that it lacks."""
    view = code.view(term.spread_along(total.shape), total.shape)
    code(call("add_multiple", total.name, view, str(stride)))


def _steps(code: Code, address: Address, shape: Shape, scale: int) -> Pattern:
    """The step across the partitions, and those along the shape."""
    counts = [(code.frame.layout.partition, code.frame.partitions), *shape.items()]
    return [(address.stride(axis) * scale, n) for axis, n in counts]


def _pattern(code: Code, address: Address, shape: Shape, scale: int) -> Pattern:
    """Of memory in which an element takes `scale` words."""
    across, *along = _steps(code, address, shape, scale)
    return [across, *merged(along + [(1, scale)] * (scale > 1))]


def _start(code: Code, address: Address, scale: int) -> tuple[Size, dict[str, int]]:
    """Where a tile starts: what is known at compile time, and the strides of rolled counters."""
    start, counters = code.settle(address.access.offset * scale), {}
    for level in code.frame.rolled:
        if stride := address.stride(level.constraint.axis) * scale:
            counters[str(level.counter)] = stride
            start = normal(start - stride * level.counter)
    return start, counters


def _window(code: Code, buffer: Buffer, address: Address, pattern: Pattern) -> str:
    start, counters = _start(code, address, words(buffer.dtype))
    name, options = code.buffers[buffer], {}
    if counters:
        # A run-time offset cannot be negative, so one that runs backwards starts from its end.
        lasts = {str(level.counter): _last_start(level) for level in code.frame.rolled}
        lowest = sum(min(0, stride) * lasts[counter] for counter, stride in counters.items())
        terms = f"[{', '.join(counters)}]", str(list(counters.values())), str(-lowest)
        shift = options["scalar_offset"] = code.name("shift")
        code(f"{shift} = {call('run_time_offset', *terms)}")
        name, start = flat(code, buffer), normal(start + lowest)
    return call(f"{name}.ap", text(pattern), offset=as_python(start), **options)


def _last_start(rolled: Level) -> int:
    return (rolled.span // rolled.constraint.size - 1) * rolled.constraint.size
