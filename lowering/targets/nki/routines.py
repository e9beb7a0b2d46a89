"""Launches that only call a routine of the library, on rows that it spreads over the partitions.

The printer keeps each row in one partition. A sort, a large k and a cutoff need more than that.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lowering.ir import Buffer, Cast, Cutoff, Kernel, Load, TopK, Value, volume
from lowering.refusal import Refusal
from lowering.schedule import Placement
from lowering.sizes import Sizes
from lowering.targets.nki import costs
from lowering.targets.nki.chips import CORES, MAX_SEARCH_WIDTH, PARTITIONS, TRN2, Engine
from lowering.targets.nki.cutting import Selection, rows_of
from lowering.targets.nki.estimate import search_cycles
from lowering.targets.nki.instruction_selection import Spans
from lowering.targets.nki.instructions import words
from lowering.targets.nki.integers import EXACT, NO_INT64
from lowering.targets.nki.layout import TileLayout
from lowering.targets.nki.regular import extent
from lowering.targets.nki.schedule import NkiSchedule
from lowering.targets.nki.text import call

_WORD_BITS = 29  # as in library/keys.py
# In elements of a partition, so that all fits trn1's SBUF.
_WIDEST_CHUNK = 4096  # of up to two words
_MOST_SEARCHED = 512
_CUTOFF_CHUNK, _CUTOFF_WORDS = 1024, 3 * 8192
_PACKING_PASSES = 24
_MOST_TILES_UNROLLED = 2


class Tiles(NamedTuple):
    """How a routine cuts its rows, and the time that it would take."""

    seconds: float
    routine: str
    parts: int
    width: int
    group: int = 0  # for the routine that has groups


@dataclass(frozen=True, eq=False, kw_only=True)
class RoutineSchedule(NkiSchedule):
    tiles: Tiles
    spans: Spans  # of its int64 results that fit int32

    @property
    def stage(self) -> Selection:
        (stage,) = self.kernel.stages
        assert isinstance(stage, Selection)
        return stage

    def scratch_bytes(self, sizes: Sizes) -> int:
        stage, chunk = self.stage, self.tiles.parts * self.tiles.width
        if stage.k <= chunk:
            return 0
        runs = _next_power_of_two(volume(stage.over)) // chunk
        return CORES * runs * PARTITIONS * self.tiles.width * 4 * _words(stage, self.inputs[0])

    def body(self) -> list[str]:
        stage, tiles = self.stage, self.tiles
        rows, height = volume(rows_of(stage)), PARTITIONS // tiles.parts
        results = [self._tensor(buffer, stage.k, stage.k) for buffer in self.kernel.outputs]
        operands = [self._operand(value) for value in stage.operands]
        options = {"rows": rows, "largest": stage.largest, "parts": tiles.parts}
        options |= {"width": tiles.width} | ({"group": tiles.group} if tiles.group else {})
        if isinstance(stage, Cutoff):
            operands = [*operands[:2], f"[{''.join(operands[2:])}]"]
        settings = {name: str(value) for name, value in options.items()}
        count = math.ceil(rows / height)
        trips = f"({count} + cores - 1) // cores"
        step = [
            call(tiles.routine, *results, *operands, "first_row", **settings),
            call("advance", "first_row", f"{height} * cores"),
        ]
        loop = [f"for _ in range({trips}):", *(f"    {line}" for line in step)]
        if count > CORES * _MOST_TILES_UNROLLED:
            loop = ["def tile(_):", *loop[1:], call("nl.fori_loop", "0", trips, "tile")]
        return [f"first_row = new_counter({height} * core)", *loop]

    def _operand(self, value: Value) -> str:
        load, rows = _load_of(value), rows_of(self.stage)
        stride = load.index.stride(rows[-1]) if rows else 0
        length = volume(axis for axis in self.stage.over if axis in load.axes)
        return self._tensor(load.buffer, stride, length)

    def _tensor(self, buffer: Buffer, stride: int, length: int) -> str:
        """As the library's `Rows`."""
        names = self.kernel.buffer_names
        inside = dict(zip(names, (*self.inputs, *self.layout.kernel.outputs), strict=True))
        count = words(inside[buffer].dtype)
        flat = f"{names[buffer]}.reshape(({extent(buffer) * count},))"
        return f"({flat}, {stride}, {length}, {count})"


def routine_for(kernel: Kernel, spans: Spans) -> RoutineSchedule:
    """For a selection that stands alone, as `cut_at` leaves it."""
    (stage,), (values, positions) = kernel.stages, kernel.stores
    assert isinstance(stage, Selection)
    if any(extent(buffer) * words(buffer.dtype) >= 2**31 for buffer in kernel.buffer_names):
        raise Refusal("NKI counts in 32 bits, so a tensor has fewer than 2**31 elements")
    rows, n, keys = volume(rows_of(stage)), volume(stage.over), _load_of(stage.value).buffer
    if rows > EXACT:
        raise Refusal("rows are numbered in float32, which is exact only up to 2**24")
    if isinstance(stage, Cutoff) and keys.dtype == torch.int64:
        raise Refusal(NO_INT64)
    found = {positions.buffer: (0, n - isinstance(stage, TopK))}
    if keys in spans:
        found[values.buffer] = spans[keys]

    def inside(buffer: Buffer) -> Buffer:
        return replace(buffer, dtype=torch.int32) if buffer in {**spans, **found} else buffer

    ways = (_sorts, _searches) if isinstance(stage, TopK) else (_bisections,)
    if not (tiles := min((x for way in ways for x in way(stage, inside(keys))), default=None)):
        raise Refusal(f"a row of {n} values and their weights does not fit in SBUF")
    stores = tuple(replace(store, buffer=inside(store.buffer)) for store in kernel.stores)
    placement = Placement(replace(kernel, stores=stores))
    layout = TileLayout(placement, None, kernel.axes, {axis: axis.size for axis in kernel.axes})
    inputs = tuple(map(inside, kernel.inputs))
    return RoutineSchedule(
        kernel, (), placement, layout=layout, inputs=inputs, tiles=tiles, spans=found
    )


def _sorts(topk: Selection, keys: Buffer) -> Iterator[Tiles]:
    """Follows library/sort.py."""
    rows, n, k = volume(rows_of(topk)), volume(topk.over), topk.k
    count, longest = _words(topk, keys), _next_power_of_two(n)
    widest = _WIDEST_CHUNK if count <= 2 else _WIDEST_CHUNK // 2
    for parts in _powers_of_two(1, PARTITIONS):
        for width in _powers_of_two(1, min(widest, longest // parts)):
            if parts * width < k and (parts, width) != (PARTITIONS, widest):
                continue
            trips = math.ceil(rows * parts / PARTITIONS / CORES)
            seconds = _network_seconds(n, k, parts, width, count)
            yield Tiles(trips * seconds, "best_of_rows", parts, width, group=1)
            is_grouped = keys.dtype.is_floating_point and n <= EXACT // 2 and k <= parts * width
            most = min(width, MAX_SEARCH_WIDTH // width, n // k) if is_grouped else 1
            for group in _powers_of_two(4, most):
                seconds = _network_seconds(math.ceil(n / group), k, parts, width, 2)
                seconds += _network_seconds(k * group, k, parts, width, count)
                seconds += _vector_seconds(4 * max(n // parts, width * group))
                seconds += math.ceil(k / parts) * costs.DMA_ISSUE_SECONDS
                yield Tiles(trips * seconds, "best_of_rows", parts, width, group)


def _searches(topk: Selection, keys: Buffer) -> Iterator[Tiles]:
    rows, n, k = volume(rows_of(topk)), volume(topk.over), topk.k
    is_searchable = keys.dtype.is_floating_point or keys.dtype.itemsize <= 2
    for parts in _powers_of_two(2, PARTITIONS if is_searchable and k <= _MOST_SEARCHED else 0):
        if k <= (width := math.ceil(n / parts)) <= MAX_SEARCH_WIDTH:
            kept = _next_power_of_two(k)
            seconds = _network_seconds(parts * kept, k, parts, kept, _words(topk, keys), True)
            seconds += _vector_seconds(search_cycles(width, k, is_alone=True))
            seconds += costs.dma_seconds(TRN2, PARTITIONS * width * keys.dtype.itemsize)
            trips = math.ceil(rows * parts / PARTITIONS / CORES)
            yield Tiles(trips * seconds, "best_of_parts", parts, width)


def _network_seconds(
    n: int, k: int, parts: int, width: int, count: int, is_sorted: bool = False
) -> float:
    """For one tile of rows, whose elements have `count` words. Its blocks may come sorted."""
    wait = costs.RESULT_LATENCY_CYCLES / TRN2.vector_hz
    instructions = 2 if count == 1 else 4 * count - 1
    in_columns = instructions * _vector_seconds(width // 2) + count * wait
    in_parts = 4 * count * _vector_seconds(width) + 4 * wait
    chunk_bits, kept_bits = (parts * width).bit_length() - 1, (k - 1).bit_length()

    def exchange(bit: int) -> float:
        transfers = count * PARTITIONS * width // 2**bit if 2**bit >= 32 * width else 0
        return in_columns if 2**bit < width else in_parts + transfers * costs.DMA_ISSUE_SECONDS

    def merge(bits: int) -> float:
        return sum(map(exchange, range(bits))) + count * (_vector_seconds(width // 2) + wait)

    chunks = math.ceil(n / (parts * width))
    seconds = _PACKING_PASSES * _vector_seconds(width)
    seconds += 0 if is_sorted else sum(map(merge, range(1, kept_bits + 1)))
    seconds = chunks * seconds + (chunks - 1) * (in_parts + merge(kept_bits))
    return seconds + sum(exchange(bit) + merge(kept_bits) for bit in range(kept_bits, chunk_bits))


def _bisections(cutoff: Selection, keys: Buffer) -> Iterator[Tiles]:
    """Follows library/cutoff.py."""
    rows, n, count = volume(rows_of(cutoff)), volume(cutoff.over), _words(cutoff, keys)
    for parts in _powers_of_two(1, PARTITIONS):
        width = min(_CUTOFF_CHUNK, _next_power_of_two(math.ceil(n / parts)))
        chunks = math.ceil(n / (parts * width))
        if chunks * width * (count + 1) <= _CUTOFF_WORDS:
            bits, trips = _bits(cutoff, keys), math.ceil(rows * parts / PARTITIONS / CORES)
            seconds = (bits + _PACKING_PASSES) * chunks * _vector_seconds(width)
            seconds += bits * (_vector_seconds(width) + 12 * _vector_seconds(1))
            yield Tiles(trips * seconds, "cutoff_of_rows", parts, width)


def _bits(stage: Selection, keys: Buffer) -> int:
    position = max(1, (volume(stage.over) - 1).bit_length())
    return 8 * keys.dtype.itemsize + position + keys.dtype.is_floating_point


def _words(stage: Selection, keys: Buffer) -> int:
    return math.ceil(_bits(stage, keys) / _WORD_BITS)


def _load_of(operand: Value) -> Load:
    load = operand.value if isinstance(operand, Cast) else operand
    assert isinstance(load, Load)
    return load


def _vector_seconds(cycles: float) -> float:
    return costs.seconds(TRN2, Engine.vector, cycles)


def _next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _powers_of_two(least: int, most: int) -> Iterator[int]:
    return (2**bits for bits in range(least.bit_length() - 1, most.bit_length()))
