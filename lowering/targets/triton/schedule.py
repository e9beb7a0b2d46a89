"""What the Triton target decides about a launch, and the GPU that it decides for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum, auto

import torch

from lowering.ir import Axis, Cutoff, TopK
from lowering.schedule import Grid, Pass, Phase, Runs, Schedule
from lowering.schedule.legality import FusionLimits
from lowering.sizes import Sizes, ceil_div, product

WARP = 32
CUTOFF_SLOTS = 4096  # the pairs of a long row that are collected, and then held whole
Selection = TopK | Cutoff
LIMITS = FusionLimits(
    on_chip=1024,
    enough_rows=1,  # few rows are no obstacle where a row can be split
    small_work=1 << 16,
    longest_row=16384,
    chains_products=True,
    pairs_products=True,
    rounds_stored_products=True,
    tiles_reductions=True,
    tests_tiles=True,
    scatters_as_rows=True,
)


@dataclass(frozen=True)
class Gpu:
    processors: int = 132  # an H100's
    tf32: bool = False  # whether float32 products may round their operands
    is_deterministic: bool = False  # whether the order of atomic updates must not show


class Method(Enum):
    """The ways to run a `TopK`, and then a `Cutoff`. Each has a template of its name."""

    ARGMAX = "argmax"
    ROUNDS = "rounds"
    MERGE = "merge"
    INSERTION = "insertion"
    RADIX = "radix"
    THRESHOLD = "threshold"
    SORT = "sort"
    WINNERS = "winners"
    GIVEN = "given"
    BISECTION = "bisection"
    BUCKETS = "buckets"


class Role(Enum):
    """What the rewrite that made a kernel knows of it."""

    ANY = auto()
    CANDIDATES = auto()  # it selects among what a sieve or a screen left of each row
    MERGE = auto()  # each element searches the other runs of a sort


_COLLECTING = (Method.RADIX, Method.THRESHOLD, Method.WINNERS, Method.BUCKETS)
_SURVEYING = (Method.RADIX, Method.BUCKETS)


@dataclass(frozen=True)
class Scratch:
    """Memory that each program has to itself."""

    name: str
    dtype: torch.dtype
    count: int


@dataclass(frozen=True, eq=False)
class TritonSchedule(Schedule):
    # How much of each axis a block holds. Those above 1 are the block's dimensions, in this order.
    blocks: dict[Axis, int] = field(default_factory=dict)
    methods: dict[Selection, Method] = field(default_factory=dict)
    role: Role = Role.ANY
    warps: int = 4
    stages: int = 1  # tiles of a product that are loaded ahead
    precision: str = "ieee"
    wide_offsets: bool = False
    wide_tags: bool = False
    hints: tuple[int, ...] = ()  # the values of the kernel's symbols in the call that was planned
    alternatives: tuple[TritonSchedule, ...] = ()  # for the autotuner to try

    @property
    def needs_registers(self) -> bool:
        """Whether ptxas might spill, to fit more programs on a processor."""
        return bool(self.kernel.dots or self.methods) or self.role is Role.MERGE

    def arrange(self, phase: Phase) -> Pass:
        counting = (t for t, m in self.methods.items() if m in _SURVEYING and t in phase.members)
        arranged = replace(super().arrange(phase), surveyed=tuple(counting))
        if phase.feeds[1:] and self.kernel.stages == self.kernel.dots:  # siblings share one loop
            both = replace(phase.feeds[0], members=tuple(self.kernel.dots))
            arranged = replace(arranged, feeds=(self.arrange(both),))
        for dot in self.kernel.dots:
            if dot.choice and phase.is_fed_by(dot):
                (rows,) = dot.choice.axes
                return replace(arranged, tiles=(Runs(rows, self.blocks[rows], dot),))
        return arranged

    @property
    def scratch(self) -> dict[Selection, Scratch]:
        """Where a selection collects its winners' keys and tags, and a cutoff their weights."""
        collecting = (topk for topk, method in self.methods.items() if method in _COLLECTING)
        return {
            topk: Scratch(f"scratch{number}", key_type(topk), self._scratch_count(topk))
            for number, topk in enumerate(collecting)
        }

    def scratch_bytes(self, sizes: Sizes) -> int:
        programs = (ceil_div(c.axis.size, c.size) for c in self.constraints if isinstance(c, Grid))
        each = sum(scratch.count * scratch.dtype.itemsize for scratch in self.scratch.values())
        return each * sizes.value(product(programs))

    def _scratch_count(self, selection: Selection) -> int:
        return 2 * self.blocks[selection.rank] if selection.rank else 4 * CUTOFF_SLOTS


def key_type(topk: Selection) -> torch.dtype:
    return torch.int32 if topk.dtype.itemsize == 4 else torch.int64
