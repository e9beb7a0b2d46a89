"""Arranges the work of a task: each bundle's lanes, method and order, and what it keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import torch

from lowering.ir import (
    Axes,
    Axis,
    Carry,
    Cutoff,
    Dot,
    Load,
    Piece,
    Previous,
    Reduce,
    Scatter,
    Stage,
    TopK,
    Value,
    walk,
    without,
)
from lowering.ir.values import result_number
from lowering.passes.broadcast import unbroadcast
from lowering.schedule import Pass, Phase, Place, Placement, Tiling
from lowering.schedule.bundles import Bundle, all_bundles, bundles_of, ending_with
from lowering.schedule.places import needed
from lowering.sizes import contiguous_strides
from lowering.targets.cpu.carrying import arrange_carry
from lowering.targets.cpu.costs import Method, is_costly
from lowering.targets.cpu.prefetching import LARGE_BYTES
from lowering.targets.cpu.product.arrangement import arrange_product
from lowering.targets.cpu.product.plan import ProductPlan
from lowering.targets.cpu.product.thin import thin_sums
from lowering.targets.cpu.row_values import row_values
from lowering.targets.cpu.staging import CpuSweep, Staging, filled
from lowering.targets.cpu.streams import between_runs, bulk, in_streams, memory_order

MOST_KEPT = 1 << 16  # elements of a value that is kept for a later sweep


class Arranger:
    def __init__(
        self,
        placement: Placement,
        tilings: Sequence[Tiling],
        plans: Mapping[Dot, ProductPlan],
        task: Staging,
    ) -> None:
        self._placement = placement
        self._tilings = tilings
        self._plans = plans
        self._task = task
        self._costs = task.costs
        self._waiting = {bundle.members: bundle.roots for bundle in all_bundles(placement)}
        self._waiting |= {(dot,): [*dot.factors] for dot in plans if placement.pieces(dot)}

    def passes(self) -> list[Pass]:
        """The bundles that are fed tile by tile share a pass. Any other takes the task whole."""
        passes = []
        for phase in self._placement.phases:
            bundles = bundles_of(phase)
            fed = [each for each in bundles if not self._placement.tiled.isdisjoint(each.reads)]
            if fed:
                passes.append(self._streamed(phase, fed))
            for bundle in (each for each in bundles if each not in fed):
                passes.append(self._whole(_part(phase, [bundle]), [bundle], self._task))
        return passes

    def _streamed(self, phase: Phase, bundles: list[Bundle]) -> Pass:
        copies = self._task.place_gathers([root for each in bundles for root in each.roots])
        # A fold's pieces need not be whole vectors, which the slots along a kept axis are.
        cut = phase.axes if self._plans else [a for x in bundles for s in x.stages for a in s.over]
        tiles = tuple(each for each in self._tilings if each.axis in cut)
        tile = self._task.within(tiles)
        # Copies of the phases, since another pass may make the same stages in places of its own.
        upstream = map(replace, dict.fromkeys(phase.upstream()))
        feeds = [self._whole(each, bundles_of(each), tile) for each in upstream]
        sweeps: list[CpuSweep] = []
        for bundle in bundles:
            if isinstance(carry := bundle.members[0], Carry):
                results = self._placement.kernel.results_of(carry)
                starts, updates = arrange_carry(carry, results, tile, self._task)
                copies, sweeps = (*copies, *starts), sweeps + updates
            else:
                sweeps += self._sweeps(bundle, tile, self._task)
        return Pass(_part(phase, bundles), tiles, tuple(sweeps), tuple(feeds), copies)

    def _whole(self, phase: Phase, bundles: list[Bundle], tile: Staging) -> Pass:
        if isinstance(dot := phase.members[0], Dot):
            return arrange_product(phase, dot, self._plans[dot], tile)
        copies = tile.place_gathers([root for each in bundles for root in each.roots])
        sweeps = [sweep for each in bundles for sweep in self._sweeps(each, tile, tile)]
        return Pass(phase, (), tuple(sweeps), copies=copies)

    def _sweeps(self, bundle: Bundle, tile: Staging, outer: Staging) -> list[CpuSweep]:
        """The results have their places in `outer`, which is `tile` unless that is streamed."""
        self._waiting.pop(bundle.members, None)
        if tile is outer and (thin := thin_sums(bundle, tile.places, self._costs, tile.tile)):
            return [thin.sweep(bundle.stages, tile)]
        lane, method = self._costs.choose(bundle, tile.places, tile.tile, tile is not outer)
        if method is Method.NETWORK and bundle.topk and self._is_of_values(bundle.topk):
            method = Method.LEADERS
        per_row = row_values(bundle, lane, tile) if tile is self._task else []
        kept = self._kept(bundle, lane, tile) if tile is outer else {}
        results = {stage: _result_places(stage, lane, method, outer) for stage in bundle.stages}
        if method and method.needs_rows:
            *sweeps, last = _select_from_rows(bundle, lane, kept, tile)
        else:
            order = self._loop_order(bundle, tile, lane, method)
            writes = tuple((place, value) for value, place in kept.items())
            sweeps, last = [], tile.sweep(order, lane, bundle.roots, writes=writes)
            last = in_streams(last, bundle, tile)
        outer.places |= kept
        if tile is self._task and not self._plans:
            tile.places |= self._left_in_results(bundle, tile) | kept
        for stage, places in results.items():
            used = self._placement.kernel.results_of(stage)
            outer.places |= {result: places[result_number(result)] for result in used}
        last = replace(last, members=bundle.members, results=results, method=method)
        return [*per_row, *sweeps, last]

    def _left_in_results(self, bundle: Bundle, tile: Staging) -> dict[Value, Place]:
        """A stored sum of tensors, as of a residual, is quicker to read back than they are."""
        found: dict[Value, Place] = {}
        for store in (x for x in bundle.stores if not isinstance(x, Scatter)):
            value, rows = store.value, self._placement.kernel.rows
            loads = [x for x in needed([value], tile.places) if isinstance(x, Load)]
            is_own = set(rows) <= set(value.axes) == set(store.index.terms)
            is_alike = all(x.index.strides == store.index.strides for x in loads)
            is_exact = value.dtype == store.buffer.dtype
            if is_own and is_alike and is_exact and len(loads) > 1:
                found[value] = tile.places[store]
        return found

    def _is_of_values(self, topk: TopK) -> bool:
        return self._placement.kernel.results_of(topk) == [topk]

    def _loop_order(
        self, bundle: Bundle, tile: Staging, lane: Axis | None, method: Method | None
    ) -> Axes:
        """States stay in registers, unless that would mean striding through memory."""
        if not bundle.over:
            return tile.loop_order(bundle.axes, lane, bundle.roots)
        load = bulk(bundle, tile.places, self._costs)
        if load and (between := between_runs(load, bundle, self._costs)):
            order = memory_order(load, self._costs)
            if order[-1] is lane and tile.tile.extent(between[0]) != 1:
                return order
        is_wide = lane in bundle.kept and self._costs.vectors((lane,), tile.tile, lane) > 1
        is_long = self._costs.volume(bundle.over, tile.tile) > 16
        if is_wide and is_long and not (method and method.is_network):
            read = map(tile.places.get, needed(bundle.roots, tile.places))
            if any(p and p.padded is None and self._is_spread_over(p, bundle, tile) for p in read):
                return ending_with(bundle.axes, *bundle.over, lane)
        return ending_with(bundle.axes, *bundle.over)

    def _is_spread_over(self, place: Place, bundle: Bundle, tile: Staging) -> bool:
        """Whether each step reads new memory. Other tasks may read a large tensor too."""
        lacking = without(bundle.axes, place.index.axes)
        is_large = self._costs.volume(place.index.axes) * place.dtype.itemsize >= LARGE_BYTES
        return not lacking or (is_large and self._costs.volume(lacking, tile.tile) == 1)

    def _kept(self, bundle: Bundle, lane: Axis | None, tile: Staging) -> dict[Value, Place]:
        """Within a piece, a value takes the place of the one that it is made from, if it can."""
        layout, values = ending_with(bundle.axes, lane), self._worth_keeping(bundle, tile)
        if len(values) == 1 and self._placement.pieces(values[0]):
            later = walk(
                chain(*self._waiting.values()),
                lambda x: x in values or x in tile.places or isinstance(x, Stage | Previous),
            )
            for source in (x for x in needed(values, tile.places) if x not in later):
                place = tile.places.get(source)
                is_alike = place and place.padded is lane and place.index.axes == bundle.axes
                is_own = source not in self._task.places and not (place and place.index.lookups)
                if (
                    place
                    and lane
                    and is_alike
                    and is_own
                    and place.dtype == tile.held_as(values[0])
                ):
                    return {values[0]: place}
        return {value: tile.place("kept", tile.held_as(value), layout) for value in values}

    def _worth_keeping(self, bundle: Bundle, tile: Staging) -> list[Value]:
        """The costly values of this bundle that a later one would otherwise compute again."""
        places = tile.places
        if self._costs.volume(bundle.axes, tile.tile) > MOST_KEPT:
            return []
        costly: set[Value] = set()
        for value in needed(bundle.roots, places):
            inherits = any(unbroadcast(operand) in costly for operand in value.operands)
            inherits |= isinstance(value, Piece) and unbroadcast(value.value) not in places
            if value not in places and value.axes == bundle.axes and (inherits or is_costly(value)):
                costly.add(value)
        reached = walk(
            chain(*self._waiting.values()), stop=lambda x: x in costly or isinstance(x, Stage)
        )
        return [value for value in reached if value in costly]


def _part(phase: Phase, bundles: Sequence[Bundle]) -> Phase:
    return replace(phase, members=tuple(x for each in bundles for x in each.members))


def _result_places(
    stage: Stage, lane: Axis | None, method: Method | None, tile: Staging
) -> tuple[Place, ...]:
    if isinstance(stage, TopK | Cutoff):
        by_row = not (method and (method is Method.BEST or method.is_network))
        layout = ending_with(stage.axes, stage.rank, None if by_row else lane)
        return tile.place("top", stage.dtype, layout), tile.place("positions", torch.int32, layout)
    assert isinstance(stage, Reduce)
    return (tile.place(stage.reducer.name, stage.dtype, ending_with(stage.axes, lane)),)


def _select_from_rows(
    bundle: Bundle, lane: Axis | None, kept: dict[Value, Place], tile: Staging
) -> list[CpuSweep]:
    """The routine needs its operands in memory, so sweeps before it may have to put them there."""
    layout, sweeps = ending_with(bundle.axes, *bundle.over), []
    reads: dict[Value, Place] = {}
    writes: dict[Place, Value] = {}
    for operand in dict.fromkeys(bundle.roots):
        source = unbroadcast(operand)
        if not set(bundle.over) <= set(operand.axes):
            sweeps.append(tile.keep("budget", operand, operand.axes))
            reads[operand] = filled(sweeps[-1])
        elif (place := tile.places.get(source)) and _holds_rows(place, operand, bundle.over):
            reads[operand] = place
        else:
            reads[operand] = tile.place("rows", operand.dtype, layout, dense=len(bundle.over) > 1)
            writes[reads[operand]] = operand
            if source in kept or (source is operand and not place and _is_worth_reading(operand)):
                kept[source] = reads[operand]
    if writes:
        roots = list(writes.values())
        writes |= {place: value for value, place in kept.items()}
        sweeps.append(tile.sweep(layout, lane, roots, writes=tuple(writes.items())))
    return [*sweeps, tile.routine(bundle.kept, reads)]


def _is_worth_reading(rows: Value) -> bool:
    """Whether later sweeps should find the rows where they were put, and not compute them again."""
    return any(map(is_costly, walk([rows], stop=lambda value: isinstance(value, Stage))))


def _holds_rows(place: Place, operand: Value, over: Axes) -> bool:
    is_plain = place.dtype == operand.dtype and not place.index.lookups
    strides = tuple(map(place.index.stride, over))
    return is_plain and strides == contiguous_strides(axis.size for axis in over)
