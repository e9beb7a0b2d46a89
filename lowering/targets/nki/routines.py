"""Steps that only call a routine of the library, on rows that it spreads over the partitions.

The printer keeps each row in one partition. A sort, a large k and a cutoff need more than that.
"""

import math
from dataclasses import dataclass, replace

import torch

from lowering.ir import Buffer, Cast, Cutoff, Kernel, Load, TopK, Value, volume
from lowering.refusal import Refusal
from lowering.schedule import Placement
from lowering.sizes import Sizes
from lowering.targets.nki.chips import CORES, PARTITIONS
from lowering.targets.nki.cutting import Selection, rows_of
from lowering.targets.nki.instruction_selection import Spans, check_extents
from lowering.targets.nki.instructions import words
from lowering.targets.nki.integers import EXACT, NO_INT64
from lowering.targets.nki.layout import TileLayout
from lowering.targets.nki.regular import extent
from lowering.targets.nki.routine_tiles import Tiles, fastest_tiles
from lowering.targets.nki.schedule import NkiSchedule
from lowering.targets.nki.text import call

_MOST_TILES_UNROLLED = 2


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
        return self.tiles.scratch_bytes

    def body(self) -> list[str]:
        stage, tiles, rows = self.stage, self.tiles, volume(rows_of(self.stage))
        results = [self._tensor(buffer, stage.k, stage.k) for buffer in self.kernel.outputs]
        operands = [self._operand(value) for value in stage.operands]
        if isinstance(stage, Cutoff):
            operands = [*operands[:2], f"[{''.join(operands[2:])}]"]
        is_joint = tiles.parts > PARTITIONS  # the cores work on one row together
        options = {"rows": rows, "largest": stage.largest}
        options |= {"parts": f"{PARTITIONS} * cores" if is_joint else tiles.parts}
        options |= {"width": tiles.width} | ({"group": tiles.group} if tiles.group else {})
        settings = {name: str(value) for name, value in options.items()}
        work = call(tiles.routine, *results, *operands, "first_row", **settings)
        if is_joint:
            return ["first_row = new_counter(0)", work]
        height = PARTITIONS // tiles.parts
        if tiles.routine == "best_of_parts":
            starts = f"{height} * core, {rows}, {height} * cores"
            return [f"for first_row in range({starts}):", f"    {work}"]
        count = math.ceil(rows / height)
        trips = f"({count} + cores - 1) // cores"
        step = [f"    {work}", f"    {call('advance', 'first_row', f'{height} * cores')}"]
        loop = [f"for _ in range({trips}):", *step]
        if count > CORES * _MOST_TILES_UNROLLED:
            loop = ["def tile(_):", *step, call("nl.fori_loop", "0", trips, "tile")]
        return [f"first_row = new_counter({height} * core)", *loop]

    def _operand(self, value: Value) -> str:
        load, rows = _load_of(value), rows_of(self.stage)
        stride = load.index.stride(rows[-1]) if rows else 0
        length = volume(axis for axis in self.stage.over if axis in load.axes)
        return self._tensor(load.buffer, stride, length)

    def _tensor(self, buffer: Buffer, stride: int, length: int) -> str:
        """As the library's `Rows`."""
        count = words(self.inside[buffer].dtype)
        flat = f"{self.kernel.buffer_names[buffer]}.reshape(({extent(buffer) * count},))"
        return f"({flat}, {stride}, {length}, {count})"


def routine_for(kernel: Kernel, spans: Spans) -> RoutineSchedule:
    """For a selection that stands alone, as `cut_at` leaves it."""
    (stage,), (values, positions) = kernel.stages, kernel.stores
    assert isinstance(stage, Selection)
    check_extents(kernel)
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

    tiles = fastest_tiles(stage, inside(keys).dtype)
    stores = tuple(replace(store, buffer=inside(store.buffer)) for store in kernel.stores)
    placement = Placement(replace(kernel, stores=stores))
    layout = TileLayout(placement, None, kernel.axes, {axis: axis.size for axis in kernel.axes})
    buffers = {buffer: inside(buffer) for buffer in kernel.buffer_names}
    return RoutineSchedule(
        kernel, (), placement, layout=layout, inside=buffers, tiles=tiles, spans=found
    )


def _load_of(operand: Value) -> Load:
    load = operand.value if isinstance(operand, Cast) else operand
    assert isinstance(load, Load)
    return load
