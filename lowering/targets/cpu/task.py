"""Writes the body of one task: its nests in order, fed by the tiles of its product."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowering.ir import Axes, Axis, Positions, Reduce, Stage, TopK, Value, walk
from lowering.sizes import contiguous_strides, product
from lowering.targets.cpu.accumulators import (
    Accumulator,
    Best,
    Network,
    Order,
    Pool,
    Reduction,
    pool_size,
)
from lowering.targets.cpu.code import Code, c_size
from lowering.targets.cpu.costs import Method, is_costly
from lowering.targets.cpu.expressions import needed, plain
from lowering.targets.cpu.loops import Loops, States
from lowering.targets.cpu.nests import Nest, ending_with
from lowering.targets.cpu.places import Place, Tile
from lowering.targets.cpu.product.plan import ProductPlan
from lowering.targets.cpu.product.writer import write_product
from lowering.targets.cpu.schedule import CpuSchedule

LONG_SUM = 512  # additions in each lane
MOST_KEPT = 1 << 16  # elements of a value that is kept for a later nest


@dataclass(frozen=True)
class _Started:
    """A nest whose accumulators are ready for their first vector."""

    nest: Nest
    lane: Axis | None
    order: Axes
    accumulators: Sequence[Accumulator]
    states: States | None


class Task:
    def __init__(self, schedule: CpuSchedule, code: Code) -> None:
        self._schedule = schedule
        self._code = code
        self._costs = schedule.costs
        self._tile = schedule.task
        self._waiting = [nest for phase in schedule.nests for nest in phase]
        self.loops = Loops(schedule, code)

    def write(self) -> None:
        dot, plan = self._schedule.kernel.dot, self._schedule.product
        if dot and plan and plan.is_resident:
            self._code("// The product")
            self.loops.places[dot] = write_product(self.loops, dot, plan, self._tile)
        for phase in self._schedule.nests:
            fed = [nest for nest in phase if nest.reads_product and dot not in self.loops.places]
            if fed and plan:
                self._stream(fed, plan)
            for nest in (nest for nest in phase if nest not in fed):
                self._run(nest)

    def _run(self, nest: Nest) -> None:
        loops, tile = self.loops, self._tile
        self._waiting.remove(nest)
        loops.find_gathers(nest.roots, tile)
        lane, method = self._costs.choose(nest, loops.places, tile)
        self._describe(nest, method)
        shared = {
            value: loops.scratch.array(
                "kept", loops.held_as(value), tile, ending_with(nest.axes, lane)
            )
            for value in self._worth_keeping(nest)
        }
        if nest.topk and method is Method.ROW:
            self._select_from_rows(nest, nest.topk, lane, shared)
        else:
            started = self._start(nest, tile, lane, method)
            self._sweep(started, tile, shared)
            self._finish(started)
        loops.places.update(shared)

    def _stream(self, nests: list[Nest], plan: ProductPlan) -> None:
        loops, dot = self.loops, self._schedule.kernel.dot
        assert dot
        tile = self._tile.within(self._schedule.streaming)
        layout = plan.sums_layout(dot)
        sums = Place(
            "", dot.dtype, tile.relative(layout, contiguous_strides(map(tile.extent, layout)))
        )
        started = []
        for nest in nests:
            self._waiting.remove(nest)
            loops.find_gathers(nest.roots, self._tile)
            lane, method = self._costs.choose(
                nest, {**loops.places, dot: sums}, tile, is_streamed=True
            )
            self._describe(nest, method)
            started.append(self._start(nest, tile, lane, method))
        with loops.tiled(self._tile, self._schedule.streaming) as tile:
            loops.places[dot] = write_product(loops, dot, plan, tile)
            for each in started:
                self._sweep(each, tile, {})
        for each in started:
            self._finish(each)

    def _start(self, nest: Nest, tile: Tile, lane: Axis | None, method: Method | None) -> _Started:
        order = self._loop_order(nest, tile, lane, method)
        is_cut = any(tile.extent(axis) != self._tile.extent(axis) for axis in nest.over)
        resumes = is_cut or order[len(order) - len(nest.over) :] != nest.over
        accumulators = [self._accumulator(s, nest, lane, method, resumes) for s in nest.stages]
        states = None
        if resumes:
            states = self.loops.start_states(self._tile, nest.kept, lane, accumulators)
        return _Started(nest, lane, order, accumulators, states)

    def _sweep(self, started: _Started, tile: Tile, shared: dict[Value, Place]) -> None:
        writes = [(self.loops.places[store], store.value) for store in started.nest.stores]
        writes += [(place, value) for value, place in shared.items()]
        self.loops.sweep(
            tile, started.order, started.lane, writes, started.accumulators, started.states
        )

    def _finish(self, started: _Started) -> None:
        if started.states:
            self.loops.finish_states(self._tile, started.nest.kept, started.lane, started.states)
        for each in started.accumulators:
            self._publish(each.stage, each.values, each.positions)

    def _loop_order(self, nest: Nest, tile: Tile, lane: Axis | None, method: Method | None) -> Axes:
        """Accumulators stay in registers, unless that would mean striding through memory."""
        if not nest.stages:
            return self.loops.loop_order(nest.axes, lane, nest.roots)
        is_wide = lane in nest.kept and self._costs.vectors((lane,), tile, lane) > 1
        if is_wide and method is not Method.NETWORK and self._costs.volume(nest.over, tile) > 16:
            read = (self.loops.places.get(v) for v in needed(nest.roots, self.loops.places))
            if any(p and p.padded is None and p.index.axes == nest.axes for p in read):
                return ending_with(nest.axes, *nest.over, lane)
        return ending_with(nest.axes, *nest.over)

    def _accumulator(
        self, stage: Stage, nest: Nest, lane: Axis | None, method: Method | None, resumes: bool
    ) -> Accumulator:
        scratch, lanes = self.loops.scratch, self._costs.lanes
        if isinstance(stage, Reduce):
            result = scratch.array(
                stage.reducer.name, stage.dtype, self._tile, ending_with(stage.axes, lane)
            )
            additions = self._costs.vectors(nest.over, Tile(()), lane)
            is_long = additions > LONG_SUM or not all(isinstance(a.size, int) for a in nest.over)
            return Reduction(stage, lane, result, is_long=is_long)
        assert isinstance(stage, TopK)
        if method is not Method.POOL:
            results = self._results(stage, ending_with(stage.axes, stage.rank, lane))
            return (Best if method is Method.BEST else Network)(stage, lane, *results)
        size = pool_size(stage.k, lanes) * (lanes if lane in nest.kept else 1)
        slots = self.loops.slots(self._tile, nest.kept, lane)[1] if resumes else 1
        memory = scratch.reserve("candidates", Order.of(stage).key, size * slots)
        results = self._results(stage, ending_with(stage.axes, stage.rank))
        return Pool(stage, lane, *results, memory=memory, slot_size=size)

    def _results(self, topk: TopK, layout: Axes) -> tuple[Place, Place]:
        values = self.loops.scratch.array("top", topk.dtype, self._tile, layout)
        return values, self.loops.scratch.array("positions", torch.int32, self._tile, layout)

    def _select_from_rows(
        self, nest: Nest, topk: TopK, lane: Axis | None, shared: dict[Value, Place]
    ) -> None:
        loops, tile = self.loops, self._tile
        rows = loops.places.get(plain(topk.value))
        if not rows or not _holds_rows(rows, topk):
            layout = ending_with(nest.axes, *nest.over)
            rows = loops.scratch.array("rows", topk.dtype, tile, layout, dense=len(nest.over) > 1)
            if plain(topk.value) in shared:
                shared[plain(topk.value)] = rows
            writes = {rows: topk.value} | {place: value for value, place in shared.items()}
            loops.sweep(tile, layout, lane, list(writes.items()))
        order = Order.of(topk)
        memory = loops.scratch.reserve(
            "candidates", order.key, pool_size(topk.k, self._costs.lanes)
        )
        results = self._results(topk, ending_with(topk.axes, topk.rank))
        length = product(map(tile.valid, topk.over))
        with loops.each(tile, nest.kept) as row:
            arguments = [rows.address(row.tile), c_size(length), c_size(topk.k), memory]
            arguments += [place.address(row.tile) for place in results]
            self._code(f"{order.name}_of_row({', '.join(arguments)});")
        self._publish(topk, *results)

    def _publish(self, stage: Stage, values: Place, positions: Place | None) -> None:
        self.loops.places[stage] = values
        for value in self._schedule.kernel.values:
            if positions and isinstance(value, Positions) and value.topk is stage:
                self.loops.places[value] = positions

    def _worth_keeping(self, nest: Nest) -> list[Value]:
        """The costly values of this nest that a later one would otherwise compute again."""
        places = self.loops.places
        if self._costs.volume(nest.axes, self._tile) > MOST_KEPT:
            return []
        costly: set[Value] = set()
        for value in needed(nest.roots, places):
            inherits = any(plain(operand) in costly for operand in value.operands)
            if value not in places and value.axes == nest.axes and (inherits or is_costly(value)):
                costly.add(value)
        later = [root for each in self._waiting for root in each.roots]
        reached = walk(later, stop=lambda value: value in costly or isinstance(value, Stage))
        return [value for value in reached if value in costly]

    def _describe(self, nest: Nest, method: Method | None) -> None:
        names = self._schedule.kernel.buffer_names
        over = ", ".join(axis.name for axis in nest.over)
        reducers = [stage.reducer.name for stage in nest.stages if isinstance(stage, Reduce)]
        parts = [f"{', '.join(reducers)} over {over}"] if reducers else []
        if nest.topk and method:
            parts.append(f"top {nest.topk.k} over {over}, by {method.value}")
        if nest.stores:
            parts.append(f"write {', '.join(names[store.buffer] for store in nest.stores)}")
        text = "; ".join(parts)
        self._code("")
        self._code(f"// {text[0].upper()}{text[1:]}")


def _holds_rows(place: Place, topk: TopK) -> bool:
    strides = tuple(map(place.index.stride, topk.over))
    is_plain = place.dtype == topk.dtype and not place.index.lookups
    return is_plain and strides == contiguous_strides(axis.size for axis in topk.over)
