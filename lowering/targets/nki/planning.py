"""Chooses a kernel's layout, whether to split it, and which loops to roll."""

import math
from dataclasses import dataclass
from itertools import islice

from lowering.ir import Axes, Axis, Buffer, Kernel, TopK, stages_used, volume, without
from lowering.refusal import Refusal
from lowering.schedule import Constraint, Grid, MatrixUnit, Schedule, Tiling, Vector, phases
from lowering.schedule.split import can_split, split
from lowering.sizes import Sizes
from lowering.targets.nki.chips import CHIPS, PARTITIONS
from lowering.targets.nki.estimate import MOST_UNROLLED, Estimate
from lowering.targets.nki.instruction_selection import Spans, select_instructions
from lowering.targets.nki.layout import TileLayout, layouts

SBUF_BYTES = min(chip.sbuf_bytes for chip in CHIPS.values())  # one source serves every chip
LAUNCH_SECONDS = 20e-6  # assumed: what a split has to save for each kernel that it adds
_SHORTEST_SPLIT = 32
_WIDTHS_TRIED = 4


class Rolled(Tiling):
    """A loop that the chip runs. Its iterations do not overlap, so each holds many tiles."""

    label = "block"


@dataclass(frozen=True, eq=False, kw_only=True)
class NkiSchedule(Schedule):
    layout: TileLayout  # of the kernel after instruction selection
    inputs: tuple[Buffer, ...]
    seconds: float


def plan(kernel: Kernel, sizes: Sizes) -> list[NkiSchedule]:
    choices, refusals = [], []
    for kernels in ([kernel], *_splits(kernel, sizes)):
        try:
            choices.append(_schedules(kernels))
        except Refusal as refusal:
            refusals.append(refusal)
    if not choices:
        raise refusals[0]
    return min(choices, key=lambda launches: sum(s.seconds + LAUNCH_SECONDS for s in launches))


def _splits(kernel: Kernel, sizes: Sizes) -> list[list[Kernel]]:
    """Few rows leave most partitions idle. The parts of a long axis can fill them."""
    most_kernels = PARTITIONS // volume(kernel.rows)  # each may have to read the rows again
    if most_kernels < 2:
        return []
    depth = kernel.dot.over if kernel.dot else ()
    axes = [axis for axis in without(kernel.axes, depth) if can_split(kernel, axis)]
    axes = [axis for axis in axes if axis.size >= _SHORTEST_SPLIT]
    found = (split(kernel, axis, PARTITIONS, sizes) for axis in axes)
    return [kernels for kernels in found if 1 < len(kernels) <= most_kernels]


def _schedules(kernels: list[Kernel]) -> list[NkiSchedule]:
    spans: Spans = {}
    schedules = []
    for kernel in kernels:
        selected = select_instructions(kernel, spans)
        spans = {**spans, **selected.spans}
        estimate = _best_layout(selected.kernel)
        layout = estimate.layout
        schedules.append(
            NkiSchedule(
                kernel,
                _constraints(estimate),
                _matrix_unit(layout),
                layout=layout,
                inputs=selected.inputs,
                seconds=estimate.seconds,
            )
        )
    return schedules


def _best_layout(kernel: Kernel) -> Estimate:
    found: list[Estimate] = []
    for family in layouts(kernel):
        estimates = (Estimate(layout, phases(layout.kernel)) for layout in family)
        found += islice(
            (each for each in estimates if each.sbuf_bytes <= SBUF_BYTES), _WIDTHS_TRIED
        )
    if found:
        return min(found, key=lambda estimate: estimate.seconds)
    if kernel.dot and not set(kernel.rows) - set(kernel.dot.batch_axes):
        raise Refusal("the product would have to be reduced across partitions")
    k = max((stage.k for stage in kernel.stages if isinstance(stage, TopK)), default=0)
    if k > 1024:
        raise Refusal(f"the best {k} of each row do not fit in SBUF beside the row")
    raise Refusal("no tiling suits all its stages and fits in SBUF")


def _constraints(estimate: Estimate) -> tuple[Constraint, ...]:
    layout = estimate.layout
    kernel = layout.kernel
    unrolled: dict[Axis, int] = {}

    def unroll(loops: Axes, instructions: float) -> float:
        for axis in reversed(loops):
            trips = layout.trips(axis)
            most = max(1, int(MOST_UNROLLED // max(1, instructions)))
            count = trips
            if trips > most:
                # A block that divides the axis needs no second copy of its body for the rest.
                most = min(most, trips // 2)
                count = next((n for n in range(most, most // 2, -1) if trips % n == 0), most)
            unrolled[axis] = min(count, unrolled.get(axis, trips))
            instructions *= unrolled[axis]
        return instructions

    body = 0.0
    for phase, instructions in zip(phases(kernel), estimate.instructions, strict=True):
        used = stages_used(operand for member in phase.members for operand in member.operands)
        depth = layout.looped(kernel.dot.over) if kernel.dot and kernel.dot in used else ()
        instructions /= math.prod(map(layout.trips, depth))
        body += unroll((*layout.column_loops(phase), *depth), instructions)
    unroll(layout.row_loops, body)

    constraints: list[Constraint] = []
    for axis in layout.looped(layout.order):
        tile = layout.tiles[axis]
        if unrolled.get(axis, math.inf) < layout.trips(axis):
            constraints.append(Rolled(axis, tile * unrolled[axis]))
        constraints.append((Grid if axis in kernel.rows else Tiling)(axis, tile))
    return tuple(constraints)


def _matrix_unit(layout: TileLayout) -> MatrixUnit | None:
    if not (dot := layout.kernel.dot):
        return None
    assert layout.partition
    stationary, _ = layout.factors(dot)
    columns = without(dot.axes, stationary.axes)[-1]
    return MatrixUnit(
        rows=Vector(layout.partition, layout.tiles[layout.partition]),
        columns=Vector(columns, layout.tiles[columns]),
        depth=Vector(layout.depth, min(PARTITIONS, layout.tiles[layout.depth])),
    )
