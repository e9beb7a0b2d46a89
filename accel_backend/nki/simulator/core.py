"""The state of one NeuronCore while it runs a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from accel_backend.nki.simulator import pricing
from accel_backend.nki.simulator.dtypes import STORED_AS
from accel_backend.nki.simulator.errors import kernel_site, refusal
from accel_backend.nki.simulator.layout import Shape
from accel_backend.nki.simulator.memory import Buffer, Footprint, Lifetime, Memory, Storage
from accel_backend.nki.simulator.team import Loop, Team
from accel_backend.nki.simulator.tensor import Tensor
from accel_backend.nki.simulator.timeline import Timeline
from accel_backend.nki.simulator.view import View
from lowering.targets.nki.chips import PARTITIONS, PSUM_BYTES, TRN2, Chip, Engine

selected_chip: ContextVar[Chip | None] = ContextVar("selected_chip", default=None)
running_core: ContextVar[Core | None] = ContextVar("running_core", default=None)


def current_core() -> Core:
    core = running_core.get()
    if core is None:
        raise refusal("this can only be called while a kernel under @nki.jit runs")
    return core


def current_chip() -> Chip:
    core = running_core.get()
    return core.chip if core else selected_chip.get() or TRN2


class Core:
    """It either computes values, or follows shapes only and keeps a timeline."""

    def __init__(self, chip: Chip, team: Team, program_id: int, shapes_only: bool) -> None:
        self.chip = chip
        self.team = team
        self.program_id = program_id
        self.timeline = Timeline() if shapes_only else None
        self.instructions = 0
        self.loops: list[Loop] = []  # the rolled ones, as they are entered
        self.accumulators: dict[Engine, np.ndarray] = {}
        self.footprints = {
            Buffer.sbuf: Footprint(Buffer.sbuf, chip.sbuf_bytes),
            Buffer.psum: Footprint(Buffer.psum, PSUM_BYTES),
        }
        self._tiles: list[Lifetime] = []
        self._whole_buffers: dict[Buffer, Memory] = {}
        self._shared_allocations = 0

    def allocate(
        self, shape: Shape, dtype: str, buffer: Buffer, address: Sequence[int] | None = None
    ) -> Tensor:
        rows = shape[0] if buffer in self.footprints else 1
        size = math.prod(shape) * STORED_AS[dtype].itemsize
        storage = Storage(buffer, rows, size // rows, kernel_site())
        if storage.on_chip:
            self._place(storage, address)
            if not storage.placed:
                self._tiles.append(storage.lifetime)
        if self.timeline is None:
            storage.memory = self._memory_for(storage, size)
        return Tensor(storage, dtype, shape)

    def issue(
        self,
        name: str,
        engine: Engine,
        outputs: Sequence[View],
        inputs: Sequence[View],
        detail: str | int | None = None,
    ) -> bool:
        """Account for an instruction, and say whether its result is to be computed."""
        indices = [
            view.indirection.index
            for view in (*outputs, *inputs)
            if view.indirection and isinstance(view.indirection.index, View)
        ]
        for view in (*outputs, *inputs, *indices):
            self._use(view.storage.lifetime)
        self.instructions += 1
        if self.timeline is not None:
            self._check_without_data(outputs, inputs)
            instruction = pricing.Instruction(name, engine, outputs, inputs, detail)
            self.timeline.add(pricing.stages(self.chip, instruction), outputs, (*inputs, *indices))
        for view in outputs:
            view.storage.was_written = True
        return self.timeline is None

    @contextmanager
    def loop_iteration(self, times: int = 1) -> Iterator[None]:
        """One pass through the body of a rolled loop, standing for `times` of them."""
        outer_tiles, start = len(self._tiles), self.instructions
        mark = self.timeline.barrier() if self.timeline else None
        yield
        if self.timeline and mark:
            self.timeline.repeat(mark, times)
        self._retire_tiles(outer_tiles)
        # All iterations share one placement, so a tile from outside holds its room throughout.
        for tile in self._tiles:
            if tile.last_use >= start:
                tile.first_use = min(tile.first_use, start)
                tile.last_use = self.instructions - 1

    def finish(self) -> dict[Buffer, int]:
        """Check that the kernel fits, and return its peak bytes per partition."""
        self._retire_tiles(0)
        return {buffer: footprint.peak() for buffer, footprint in self.footprints.items()}

    def _use(self, tile: Lifetime) -> None:
        if tile.expired:
            raise refusal(
                f"the tile from line {tile.site.line} outlives the loop iteration that "
                "allocated it; allocate it before the loop"
            )
        if tile.first_use < 0:
            tile.first_use = self.instructions
        tile.last_use = self.instructions

    def _check_without_data(self, outputs: Sequence[View], inputs: Sequence[View]) -> None:
        for view in inputs:
            storage = view.storage
            if storage.on_chip and not (storage.was_written or storage.placed):
                raise refusal(
                    f"{view}, allocated at line {storage.site.line}, is read but was never written"
                )
        for view in (*outputs, *inputs):
            index = view.indirection.index if view.indirection else None
            if index is not None and not isinstance(index, View) and index.value is not None:
                view.check_index(index.value)

    def _retire_tiles(self, first: int) -> None:
        for tile in self._tiles[first:]:
            tile.expired = True
            self.footprints[tile.buffer].add(tile)
        del self._tiles[first:]

    def _place(self, tile: Storage, address: Sequence[int] | None) -> None:
        footprint = self.footprints[tile.buffer]
        capacity = footprint.capacity
        partition, column = address or (0, 0)
        if partition + tile.rows > PARTITIONS or column + tile.row_bytes > capacity:
            raise refusal(
                f"{tile.buffer.name.upper()} overflows: the tile ends at partition "
                f"{partition + tile.rows} of {PARTITIONS}, and at byte "
                f"{column + tile.row_bytes:,} of {capacity:,}"
            )
        if address is not None:
            tile.placed, tile.pitch, tile.base = True, capacity, partition * capacity + column
            footprint.placed_end = max(footprint.placed_end, column + tile.row_bytes)

    def _memory_for(self, storage: Storage, size: int) -> Memory:
        if storage.placed:
            if storage.buffer not in self._whole_buffers:
                whole = np.zeros(PARTITIONS * storage.pitch, np.uint8)
                self._whole_buffers[storage.buffer] = Memory(whole)
            if storage.buffer is Buffer.psum:
                storage.own_writes = np.zeros(size, np.uint8)
            return self._whole_buffers[storage.buffer]
        if storage.buffer is not Buffer.shared_hbm:
            return Memory(np.empty(size, np.uint8))
        # Each core has its own record of what is written: it cannot rely on the other's writes.
        self._shared_allocations += 1
        return Memory(self.team.shared_bytes(self._shared_allocations - 1, size))
