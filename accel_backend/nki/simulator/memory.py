"""Allocations: their bytes, which of those were written, and whether they fit the chip."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import numpy as np

from accel_backend.nki.simulator.errors import Site, refusal
from lowering.targets.nki.chips import PSUM_BANK_BYTES


class Buffer(Enum):
    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"


# The states of a byte.
UNWRITTEN, WRITTEN, MATMUL_RESULT = 0x00, 0x01, 0xFF


class Memory:
    """Bytes, and the state of each. Keeping states is skipped while all bytes share one."""

    __slots__ = ("_bytes_marked", "data", "fully_written", "states")

    def __init__(self, data: np.ndarray, fully_written: bool = False) -> None:
        self.data = data
        self.fully_written = fully_written
        self.states: np.ndarray | None = None
        self._bytes_marked = 0

    def byte_states(self) -> np.ndarray:
        if self.states is None:
            self.states = np.full(self.data.size, self.fully_written, np.uint8)
        return self.states

    def count_written(self, size_bytes: int) -> None:
        """Notice when the last byte has been written, without a scan after each write."""
        self._bytes_marked += size_bytes
        if self._bytes_marked >= self.data.size:
            self._bytes_marked = int(np.count_nonzero(self.byte_states()))
            self.fully_written = self._bytes_marked == self.data.size

    def learn_writes_of(self, other: Memory) -> None:
        """Make visible what another core wrote to the same bytes."""
        if other.fully_written:
            self.fully_written, self.states = True, None
        elif other.states is not None and not self.fully_written:
            self.byte_states()[...] |= other.states


@dataclass(slots=True)
class Lifetime:
    """When an allocation is used, in instructions. It outlasts the bytes, which can be freed."""

    buffer: Buffer
    row_bytes: int  # what the compiler must find room for
    site: Site
    first_use: int = -1
    last_use: int = -1
    expired: bool = False  # the loop iteration that allocated it has ended


class Storage:
    """One allocation. On chip it has `row_bytes` in each partition; in HBM it is a single row."""

    def __init__(self, buffer: Buffer, rows: int, row_bytes: int, site: Site) -> None:
        self.buffer = buffer
        self.on_chip = buffer is Buffer.sbuf or buffer is Buffer.psum
        self.rows = rows
        self.row_bytes = row_bytes
        self.site = site
        self.lifetime = Lifetime(buffer, row_bytes, site)
        self.memory: Memory | None = None  # stays None when only shapes are simulated
        self.was_written = False
        # A tile that the kernel places itself is a window on the core's whole buffer.
        self.placed = False
        self.base = 0
        self.pitch = row_bytes
        # In placed PSUM, the bytes written through this allocation and not through an earlier one.
        self.own_writes: np.ndarray | None = None

    @property
    def first_partition(self) -> int:
        return self.base // self.pitch


class Footprint:
    """The use of one on-chip buffer over a kernel's run.

    The compiler places tiles, so a tile takes room only from its first use to its last. It takes
    its columns in every partition, and in PSUM whole banks.
    """

    def __init__(self, buffer: Buffer, capacity: int) -> None:
        self.buffer = buffer
        self.capacity = capacity
        self._changes: list[tuple[int, int, Site]] = []
        self.placed_end = 0  # of the tiles that the kernel placed itself

    def add(self, tile: Lifetime) -> None:
        """Record a tile that will not be used again."""
        if tile.first_use >= 0:
            granule = PSUM_BANK_BYTES if self.buffer is Buffer.psum else 1
            size = -(-tile.row_bytes // granule) * granule
            self._changes.append((tile.first_use, size, tile.site))
            self._changes.append((tile.last_use + 1, -size, tile.site))

    def peak(self) -> int:
        """The most bytes per partition in use at once, which must fit."""
        live = peak = 0
        for _, change, site in sorted(self._changes):
            live += change
            peak = max(peak, live)
            if live > self.capacity:
                raise refusal(
                    f"{self.buffer.name.upper()} overflows: with this tile, the live ones take "
                    f"{live:,} bytes per partition, of {self.capacity:,}",
                    site,
                )
        return max(peak, self.placed_end)
