"""What the schedules need to know of a processor."""

import enum
from dataclasses import dataclass

import torch

from lowering.sizes import round_up

CACHE_LINE = 64  # bytes


class Extension(enum.Flag):
    """Instructions that only some processors of a vector width have."""

    NONE = 0
    BF16 = enum.auto()  # two products of bfloat16 in each lane
    VNNI = enum.auto()  # four of bytes
    VPOPCNT = enum.auto()


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int  # vector registers
    threads: int
    cache_bytes: int = 512 << 10  # of each core's second level
    extensions: Extension = Extension.NONE
    # Types whose large products torch's own library does faster on this processor.
    library_types: frozenset[torch.dtype] = frozenset()

    def is_filled_by(self, tasks: int) -> bool:
        """Whether tasks of equal size leave the threads little idle time."""
        return tasks >= 0.85 * round_up(tasks, self.threads)
