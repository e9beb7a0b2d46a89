"""What a layout would cost, from the IR and the documented rates. It is quick, to rank layouts.

`kernel.inspect` applies the same rates to each instruction of the emitted source instead.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from lowering.ir import (
    SUM,
    Axes,
    Axis,
    Broadcast,
    Carry,
    Const,
    Dot,
    Gather,
    Iota,
    Load,
    Reduce,
    Result,
    Scan,
    Scatter,
    Stage,
    Store,
    TopK,
    Value,
    walk,
)
from lowering.ir.dtypes import HALVES
from lowering.schedule import Phase
from lowering.targets.nki import costs
from lowering.targets.nki.chips import CORES, PARTITIONS, TRN2, Engine
from lowering.targets.nki.collisions import bins_of, may_collide, scattered_axes, spare_bytes
from lowering.targets.nki.factors import in_own_layout
from lowering.targets.nki.fusing import Activation, Arithmetic, Immediate, Overwrite, Select
from lowering.targets.nki.instructions import Instruction, is_alias
from lowering.targets.nki.layout import TileLayout, covered

# NKI unrolls `range`. A loop that would unroll into more instructions than this is rolled.
MOST_UNROLLED = 16384
MATMUL_COLUMNS = TRN2.matmul_columns
# Assumed. It only breaks ties, in favour of the shorter program.
_SECONDS_PER_INSTRUCTION = 5e-9


class Estimate:
    """Of a layout with its final placement, on both cores of trn2.

    Every tile of a pass counts as live, which leaves room for overlap.
    """

    def __init__(self, layout: TileLayout) -> None:
        self.layout = layout
        self.instructions: list[float] = []  # for each phase, in one trip of its innermost loop
        self._busy: dict[Engine, float] = defaultdict(float)
        self._bytes: Counter[Phase | None] = Counter()  # None for tiles that outlast their phase
        self._issued = self._direct_transfers = 0.0
        self._batches = 1.0  # of a scatter's tile, which overlap as steps do
        steps, resident = 1, set()
        for phase in layout.placement.phases:
            columns = layout.column_loops(phase)
            loops, issued = (*layout.row_loops, *columns), self._issued
            self._shares = {axis: layout.visited_share(phase, axis) for axis in columns}
            fed = (*loops, *layout.feed_loops(phase))
            for value in _computed_in(phase):
                moving = set(self._moves_along(value)).difference(layout.row_loops)
                is_streamed = not moving.isdisjoint(fed)
                if is_streamed or value not in resident:
                    self._phase = phase if is_streamed else None
                    self._add(value, layout, fed)
                    resident.add(value)
            trips = math.prod(map(layout.trips, loops))
            self.instructions.append((self._issued - issued) / trips)
            steps = max(steps, math.prod(map(layout.trips, fed)))
        if self._issued > MOST_UNROLLED:  # so addresses are known only at run time
            self._busy[Engine.sync] += self._direct_transfers * costs.DMA_DESCRIPTOR_SECONDS
        busiest, total = max(self._busy.values()), sum(self._busy.values())
        shared = next((layout.trips(a) for a in layout.row_loops if layout.may_share(a)), 1)
        share = math.ceil(shared / CORES) / shared
        # The other engines' work hides behind the busiest's, but for one step.
        self.seconds = share * (busiest + self._issued * _SECONDS_PER_INSTRUCTION)
        self.seconds += (total - busiest) / (steps * self._batches)
        if layout.has_spare:  # it is filled and read, and the result is read and written
            self.seconds += costs.dma_seconds(TRN2, 4 * spare_bytes(layout.kernel) // CORES)
            self.seconds += 6 * costs.DMA_LATENCY_SECONDS
        self.sbuf_bytes = self._bytes.pop(None, 0) + max(self._bytes.values(), default=0)

    def _add(self, value: Value, layout: TileLayout, loops: Axes, steps: float = 1) -> None:
        if is_alias(value) or isinstance(value, Broadcast | Immediate):
            return  # it has no tile of its own
        self._times = self._executions(self._moves_along(value), loops) * steps
        n = layout.width(covered(value))
        is_in_place = isinstance(value, Overwrite) and value.is_spent
        if not (is_in_place or isinstance(value, Const | Store | Result | Stage)):
            self._bytes[self._phase] += n * value.dtype.itemsize
        match value:
            case Scatter(is_plain=False):
                self._scatter(value)
            case Scan(over, _, op):
                passes, rows = 10 if op == "logaddexp" else 4, n // layout.width(over)
                self._bytes[self._phase] += 2 * passes * n
                self._work(Engine.vector, passes * n, 5 * (rows + n // 512))
            case Load() | Store():
                self._transfer(value, layout)
            case Dot():
                self._product(value, loops)
            case TopK():
                self._search(value)
            case Reduce(_, source, reducer):
                kept = layout.width(value.axes)
                is_fused = isinstance(source, Activation) and source.may_sum
                is_fused &= reducer is SUM and kept == 1  # the activation sums as it goes
                is_fused |= isinstance(source, Select)
                self._bytes[None] += 8 * kept
                self._work(Engine.vector, n * (not is_fused) + costs.MIN_CYCLES, 2)
            case Carry(_, updated):
                self._bytes[None] += 4 * n * len(updated)
                self._work(Engine.vector, n * len(updated), len(updated))
            case Iota():
                self._work(Engine.gpsimd, costs.gpsimd_cycles(n))
            case Gather():
                self._bytes[self._phase] += 4 * n
                self._work(Engine.gpsimd, costs.gather_cycles(n))
            case Activation():
                self._work(Engine.scalar, n)
            case Select():
                self._work(Engine.vector, n)
            case Overwrite():
                if not value.is_spent:
                    self._work(Engine.scalar, n)
                self._work(Engine.vector, n)
            case Instruction("reciprocal"):
                self._work(Engine.vector, costs.reciprocal_cycles(n))
            case Instruction(_, args):
                is_half = value.dtype in HALVES and args[0].dtype in HALVES
                if isinstance(value, Arithmetic) and not all(x.is_scalar for x in value.steps):
                    is_packed = is_half and len(args) == 2 and args[1].dtype in HALVES
                    self._work(Engine.vector, costs.binary_cycles(n, packed=is_packed))
                else:
                    self._work(Engine.vector, costs.unary_cycles(TRN2, n, half=is_half))
            case _ if not isinstance(value, Const | Result):
                self._work(Engine.vector, n)

    def _transfer(self, access: Load | Store, layout: TileLayout, tiles: float = 1) -> None:
        partition, index = layout.partition, access.index
        rows = min(PARTITIONS, layout.tiles[partition]) if partition else 1
        looked_up = tuple(axis for found in index.lookups for axis in found.axes)
        if isinstance(access, Scatter):
            looked_up = scattered_axes(access)
        transfers = layout.width(looked_up)
        free = layout.free(access.axes)
        is_transposed = layout.is_transposed(access)
        run = int(rows * tiles) if is_transposed else 1
        spacing = layout.spacing(access) if isinstance(access, Load) else 1
        if spacing > 1:
            run, tiles = spacing, spacing
            self._bytes[self._phase] += spacing * layout.width(free) * access.dtype.itemsize
            self._work(Engine.scalar, layout.width(free))
        for axis in () if is_transposed else reversed(free):
            if index.stride(axis) != run or axis in looked_up:
                break
            run *= layout.tiles[axis]
        itemsize = access.buffer.dtype.itemsize
        size = int(rows * tiles) * layout.width(free) * itemsize
        seconds = costs.dma_seconds(TRN2, size, partitions=rows, run_bytes=run * itemsize)
        if is_transposed and isinstance(access, Load):
            seconds *= costs.dma_transpose_slowdown(from_hbm=True)
        elif is_transposed:  # on chip first
            seconds *= 1 + costs.dma_transpose_slowdown(from_hbm=False)
            self._bytes[self._phase] += size // rows
        if index.lookups:
            self._busy[Engine.sync] += self._times * transfers * costs.DMA_DESCRIPTOR_SECONDS
        else:
            self._direct_transfers += self._times
        if isinstance(access, Store) and isinstance(access.value, Broadcast):
            self._bytes[self._phase] += size // rows
        self._busy[Engine.dma] += self._times * max(seconds, transfers * costs.DMA_ISSUE_SECONDS)
        self._issued += self._times * (transfers + 5 * len(index.lookups))

    def _scatter(self, scatter: Scatter) -> None:
        """Follows the library's routines. Each transfer waits for the one before it."""
        layout = self.layout
        columns = layout.width(scattered_axes(scatter))
        n = layout.width(scatter.axes) * scatter.dtype.itemsize // (4 * columns) + 1
        if bins := bins_of(scatter, layout.partition):
            blocks = math.ceil(bins / PARTITIONS)
            self._work(Engine.vector, columns * (bins + 80 * blocks + 6 * n), columns * 2 * blocks)
            self._work(Engine.tensor, columns * blocks * costs.matmul_cycles(bins, 12 * n))
            self._busy[Engine.sync] += self._times * blocks * 4 * costs.DMA_LATENCY_SECONDS
            self._bytes[self._phase] += 20 * n * (columns + 3) + 8 * PARTITIONS
            return
        self._transfer(scatter, layout)
        collides = may_collide(scatter, layout.partition, layout.free(scattered_axes(scatter)))
        if not scatter.combine:
            return self._work(Engine.vector, columns * collides * 5 * PARTITIONS, columns * 8)
        is_sum = scatter.combine in ("add", "or")
        batch = min(columns, max(1, min(8, 512 // n))) if is_sum or not collides else 1
        self._batches = columns / batch
        waits = 3.5 * costs.DMA_LATENCY_SECONDS / batch + 2 * costs.DMA_ISSUE_SECONDS
        waits -= costs.DMA_DESCRIPTOR_SECONDS  # which the transfer has counted
        self._busy[Engine.sync] += self._times * columns * waits
        cycles, instructions = 2 * n, 3 + 16 // batch
        if collides and is_sum:
            cycles, instructions = cycles + batch * PARTITIONS + 9 * n, instructions + batch + 4
            self._work(Engine.tensor, columns * batch * costs.matmul_cycles(PARTITIONS, 12 * n))
            self._bytes[self._phase] += 4 * PARTITIONS * batch * (batch + 1)
        elif collides:
            cycles, instructions = cycles + 45 * PARTITIONS + 35 * n, instructions + 90
        cycles += instructions * costs.INSTRUCTION_CYCLES // 2  # the vector engine has half of them
        self._work(Engine.vector, columns * cycles, columns * instructions)
        self._bytes[self._phase] += 40 * n * batch + 16 * PARTITIONS

    def _product(self, dot: Dot, loops: Axes) -> None:
        layout = self.layout
        assert layout.partition
        steps = math.ceil(math.prod(layout.tiles[axis] for axis in dot.over) / PARTITIONS)
        m, n = layout.tiles[layout.partition], layout.width(layout.columns(dot))
        stacked, runs = layout.width(layout.stacked(dot)), 1
        if dot.groups:  # assumed: rows that choose alike come together
            runs = min(m, math.ceil(dot.groups.size / layout.trips(layout.partition)) + 1)
        stationary, moving = layout.factors(dot)
        for factor, width, count in ((stationary, m, 1.0 * stacked), (moving, n, 1.0 * runs)):
            own, axes = layout.of_factor(dot, factor), factor.value.axes
            if dot.groups in axes:  # each tile of rows loads its own matrices
                count *= self._executions(dot.axes, loops) / self._executions(axes, loops)
            pieces = math.ceil(layout.tiles[factor.across] / PARTITIONS)
            if layout.loads_whole(dot, factor):
                assert isinstance(factor.value, Load)
                most = max(8 * own.is_transposed(factor.value), 1, 4096 // width)
                transfers = math.ceil(pieces / most)
                self._times = self._executions(axes, loops) * count * transfers
                self._transfer(factor.value, own, pieces / transfers)
                self._bytes[self._phase] += width * factor.value.dtype.itemsize
            elif not factor.is_on_chip:
                for value in walk([factor.value]):
                    self._add(value, own, loops, pieces * count)
            held = steps if factor.is_turned else steps - 1
            self._bytes[None] += held * width * factor.value.dtype.itemsize
            if factor.is_turned:
                self._times = self._executions(axes, loops) * count * pieces * steps
                rows = min(width, PARTITIONS)
                self._work(Engine.tensor, costs.transpose_cycles(rows, PARTITIONS))
                self._work(Engine.scalar, rows)
        self._times = self._executions((*dot.axes, *dot.over), loops) * stacked * runs
        pieces = math.ceil(n / MATMUL_COLUMNS)
        cycles = costs.matmul_cycles(m, n, float32=dot.left.dtype == torch.float32)
        self._work(Engine.tensor, steps * cycles, steps * pieces)
        self._work(Engine.scalar, n, pieces)
        self._bytes[self._phase] += 4 * n * (stacked + bool(dot.groups))

    def _search(self, topk: TopK) -> None:
        layout, k = self.layout, topk.k
        n = layout.width(topk.over)
        searches = layout.width(topk.axes) // k
        is_alone = self._times <= CORES and searches == 1
        rounds, cycles = math.ceil(k / 8), _search_cycles(n, k, is_alone)
        is_merged = bool(layout.looped(topk.over))
        scans = (3 if cycles < _scan_cycles(n, k, is_alone) else 1) + is_merged
        repeats = searches * (3 if topk.dtype == torch.int32 else 1)
        instructions = scans * (14 + 2 * rounds) + 5 * math.ceil(n / 2048)
        self._work(Engine.vector, repeats * (cycles + is_merged * _scan_cycles(2 * k, k, is_alone)))
        self._work(Engine.scalar, repeats * 3 * n, repeats * instructions)
        self._bytes[None] += 8 * k * searches
        # Keys and columns, in the larger of the two searches; a merge also has its pool.
        keys = max(n, 2 * k * is_merged) * (12 if topk.dtype == torch.int32 else 4)
        columns = k * (16 if topk.dtype == torch.int32 else 4) + 16 * k * is_merged
        blocks = 9 * min(n, 2048)
        reordered = n * searches * topk.dtype.itemsize if len(topk.value.axes) > 2 else 0
        self._bytes[self._phase] += keys + columns + blocks + reordered

    def _moves_along(self, value: Value) -> Axes:
        along = value.over if isinstance(value, Carry) else self.layout.placement.pieces(value)
        depth = value.over if isinstance(value, Dot) else ()
        return (*covered(value), *along, *depth)

    def _executions(self, axes: Iterable[Axis], loops: Axes) -> float:
        """A value is computed inside the innermost loop that it depends on."""
        depth = max((loops.index(axis) + 1 for axis in axes if axis in loops), default=0)
        return math.prod(self.layout.trips(a) * self._shares.get(a, 1) for a in loops[:depth])

    def _work(self, engine: Engine, cycles: float, instructions: int = 1) -> None:
        self._busy[engine] += self._times * costs.seconds(TRN2, engine, cycles)
        self._issued += self._times * instructions


def _search_cycles(n: int, k: int, is_alone: bool) -> float:
    """Of the vector engine in library/topk.py, which searches the groups of a long row first."""
    scans = (_scan_cycles(width, k, is_alone) for width in (math.sqrt(n * k), math.sqrt(n * k), k))
    return min(_scan_cycles(n, k, is_alone), 2.5 * n + sum(scans))


def _scan_cycles(n: float, k: int, is_alone: bool) -> float:
    """Each instruction waits for the last, unless other tiles fill the gaps."""
    overhead = costs.INSTRUCTION_CYCLES + is_alone * costs.RESULT_LATENCY_CYCLES
    passes = 2 * math.ceil(k / 8) + (2 if k > 8 else 1)
    preparing = is_alone * (2.5 * min(n, 2048) + 5 * overhead)  # on the scalar engine
    return passes * (max(n, costs.MIN_CYCLES) + overhead) + overhead + preparing


def _computed_in(phase: Phase) -> list[Value]:
    """A product stands for the factors that have a layout apart."""
    made = {member for each in (phase, *phase.upstream()) for member in each.members}

    def is_earlier(value: Value) -> bool:
        return isinstance(value, Stage) and value not in made

    reached = in_own_layout(phase.members, is_earlier)
    return [value for value in reached if not is_earlier(value)]
