"""Loads, stores and counts, printed from the sequences that index propagation gave them."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lowering.ir import Axes, Buffer, Index, Iota, Load, Store, Value, without
from lowering.sizes import Size, as_python, normal, symbol
from lowering.targets.nki.instructions import words
from lowering.targets.nki.nest import Block, Nest, Pattern, Tile, call, merged, text
from lowering.targets.nki.regular import extent


def load(nest: Nest, value: Load, name: str, lookups: Mapping[Value, Tile]) -> Tile:
    if lookups:
        return _load_indirectly(nest, value, name, lookups)
    tile = nest.allocate(f"{name}_tile", value.dtype, nest.free(value.axes))
    across, *along = _pattern(nest, value.index * words(value.dtype), tile.axes, value.buffer)
    if nest.layout.is_transposed(value):
        source = _window(nest, name, value, [*along, across])
        nest.write(nest.routine("tiles", "load_transposed", tile.name, source))
    else:
        nest.issue("dma_copy", tile.name, _window(nest, name, value, [across, *along]))
    return tile


def store(nest: Nest, value: Store, name: str, tile: Tile) -> None:
    pattern = _pattern(nest, value.index * words(value.buffer.dtype), tile.axes, value.buffer)
    nest.issue("dma_copy", _window(nest, name, value, pattern), nest.view(tile))


def count(nest: Nest, value: Iota) -> Tile:
    return _affine(nest, "count", value.index, nest.free(value.axes))


def _load_indirectly(nest: Nest, value: Load, name: str, lookups: Mapping[Value, Tile]) -> Tile:
    """One transfer takes one offset for each partition, so there is one for each column of them."""
    index, dtype = value.index * words(value.dtype), value.dtype
    picked = nest.free(tuple(axis for found in lookups for axis in found.axes))
    run = without(nest.free(value.axes), picked)
    offsets = _affine(nest, "offsets", index, picked)
    for found, stride in index.lookups.items():
        operands = offsets.name, nest.view(lookups[found], picked), str(stride)
        nest.write(nest.routine("tiles", "add_multiple", *operands))
    tile = nest.allocate(f"{name}_tile", dtype, (*picked, *run))
    pattern = [(1, nest.partitions), *_pattern(nest, index, run, value.buffer)[1:]]

    def fetch(destination: str, column: str) -> None:
        source = call(f"{_flat(name, value.buffer)}.ap", text(pattern), vector_offset=column)
        nest.issue("dma_copy", destination, source)

    if not picked:
        fetch(tile.name, offsets.name)
        return tile
    width = nest.width(run) * words(dtype)
    with nest.block(f"for column in range({as_python(nest.width(picked))}):", Block()):
        piece = call("nl.ds", as_python(symbol("column") * width), as_python(width))
        fetch(f"{tile.name}[:, {piece}]", f"{offsets.name}[:, nl.ds(column, 1)]")
    return tile


def _affine(nest: Nest, stem: str, index: Index, axes: Axes) -> Tile:
    """A tile of the index's values along `axes`, without its lookups."""
    tile = nest.allocate(stem, torch.int32, axes)
    (across, _), *along = _pattern(nest, index, axes)
    start, counters = _start(nest, index)
    options = {"offset": start, "channel_multiplier": across}
    given = {name: as_python(size) for name, size in options.items() if size != 0}
    nest.issue("iota", tile.name, text(along), **given)
    for counter, stride in counters.items():
        column = replace(tile, name=counter, axes=(), partitions=None)
        operands = tile.name, nest.view(column, axes), str(stride)
        nest.write(nest.routine("tiles", "add_multiple", *operands))
    return tile


def _pattern(nest: Nest, index: Index, axes: Axes, buffer: Buffer | None = None) -> Pattern:
    """The step across the partitions, and those along `axes`. A ragged tile has shorter counts."""
    sequences = nest.indexing.access(index).sequences
    across, *along = [
        (sequences[axis].stride if axis in sequences else 0, nest.size(axis))
        for axis in (nest.layout.partition, *axes)
    ]
    both_words = [(1, 2)] if buffer and words(buffer.dtype) == 2 else []
    return [across, *merged(along + both_words)]


def _start(nest: Nest, index: Index) -> tuple[Size, dict[str, int]]:
    """Where a tile starts: what is known at compile time, and the strides of rolled counters."""
    start, counters = nest.settle(nest.indexing.access(index).offset), {}
    for level in (block.rolled for block in nest.blocks if block.rolled):
        if stride := index.stride(level.constraint.axis):
            counters[str(level.counter)] = stride
            start = normal(start - stride * level.counter)
    return start, counters


def _window(nest: Nest, name: str, access: Load | Store, pattern: Pattern) -> str:
    start, counters = _start(nest, access.index * words(access.buffer.dtype))
    options = {}
    if counters:
        # A run-time offset cannot be negative, so one that runs backwards starts from its end.
        levels = {str(b.rolled.counter): b.rolled for b in nest.blocks if b.rolled}
        steps = {counter: level.constraint.size for counter, level in levels.items()}
        lowest = sum(
            min(0, stride) * (levels[counter].span // steps[counter] - 1) * steps[counter]
            for counter, stride in counters.items()
        )
        terms = f"[{', '.join(counters)}]", str(list(counters.values())), str(-lowest)
        shift = options["scalar_offset"] = nest.name("shift")
        nest.write(f"{shift} = {nest.routine('tiles', 'run_time_offset', *terms)}")
        name, start = _flat(name, access.buffer), normal(start + lowest)
    return call(f"{name}.ap", text(pattern), offset=as_python(start), **options)


def _flat(name: str, buffer: Buffer) -> str:
    """A run-time offset counts in steps of the tensor's first dimension."""
    return f"{name}.reshape(({extent(buffer) * words(buffer.dtype)},))"
