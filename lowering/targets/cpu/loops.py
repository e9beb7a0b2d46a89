"""Writes loop nests, and keeps track of where each value of a task can be found."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass

import torch

from lowering.ir import Axes, Axis, Gather, Index, Load, Stage, Value, walk, without
from lowering.schedule import Tiling, Vector
from lowering.sizes import Size, contiguous_strides, floor_div, product, round_up
from lowering.targets.cpu.accumulators import Accumulator
from lowering.targets.cpu.code import Code, c_size, element_name, lane_type
from lowering.targets.cpu.expressions import Expressions, gathered, needed, plain, unrounded
from lowering.targets.cpu.narrowing import narrow_values
from lowering.targets.cpu.nests import Nest, ending_with
from lowering.targets.cpu.places import Place, Scratch, Tile, memory_places
from lowering.targets.cpu.prefetching import lookahead
from lowering.targets.cpu.schedule import CpuSchedule

_TRANSPOSABLE = (torch.float16, torch.bfloat16)  # besides the types that vectors hold


@dataclass(frozen=True)
class States:
    """Accumulators in scratch memory, for a nest that comes back to each several times."""

    arrays: Mapping[Accumulator, str]
    index: Index  # in lanes
    lanes_per_slot: int

    def slot(self, accumulator: Accumulator, nest: Expressions) -> str:
        slot = nest.start(self.index)
        slot = slot if self.lanes_per_slot == 1 or slot == "0" else f"({slot}) / LANES"
        return f"{self.arrays[accumulator]}[{slot}]"


class Loops:
    def __init__(self, schedule: CpuSchedule, code: Code) -> None:
        self.code = code
        self.costs = schedule.costs
        self.scratch = Scratch(code, self.costs.lanes)
        self._memory = memory_places(schedule.kernel)
        self.places: MutableMapping[Value, Place] = dict(self._memory)
        self._fetched: set[Value] = set()
        self._narrow = narrow_values(schedule.kernel, schedule.sizes)
        self._turned: dict[tuple[Place, Axis], Place] = {}

    def held_as(self, value: Value) -> torch.dtype:
        return torch.int32 if plain(value) in self._narrow else lane_type(value.dtype)

    @contextlib.contextmanager
    def tiled(self, tile: Tile, tilings: Sequence[Tiling]) -> Iterator[Tile]:
        """Loops over tiles. What is put in scratch memory for one is forgotten after it."""
        inner, places, turned = tile.within(tilings), self.places, self._turned
        self.places, self._turned = ChainMap({}, places), {}
        with contextlib.ExitStack() as loops:
            for tiling in tilings:
                loops.enter_context(self.code.loop(inner.indexing.levels(tiling.axis)[-1]))
            yield inner
        self.places, self._turned = places, turned

    @contextlib.contextmanager
    def each(
        self, tile: Tile, axes: Axes, lane: Axis | None = None, roots: Sequence[Value] = ()
    ) -> Iterator[Expressions]:
        """Loops over the positions of a tile, or along `lane` over its vectors."""
        nest = self._expressions(tile, axes, lane, self.places, roots)
        with contextlib.ExitStack() as loops:
            self._open(loops, nest, axes, ())
            yield nest

    def sweep(
        self,
        tile: Tile,
        order: Axes,
        lane: Axis | None,
        writes: Sequence[tuple[Place, Value]] = (),
        accumulators: Sequence[Accumulator] = (),
        states: States | None = None,
    ) -> None:
        """One loop nest. Without `states`, the reduced axes must be the innermost of `order`."""
        writes = [(place, unrounded(value, place)) for place, value in writes]
        roots = [value for _, value in writes] + [a.stage.operands[0] for a in accumulators]
        nest = self._expressions(tile, order, lane, self._within_reach(roots, tile, lane), roots)
        over = accumulators[0].stage.over if accumulators else ()
        depth = max((i + 1 for i, axis in enumerate(order) if axis not in over), default=0)
        outer, inner = order[:depth], order[depth:]
        with contextlib.ExitStack() as outer_loops:
            self._open(outer_loops, nest, outer, inner)
            held = {a: self._hold(a, nest, states, bool(inner)) for a in accumulators}
            with contextlib.ExitStack() as inner_loops:
                self._open(inner_loops, nest, inner, ())
                self._prefetch(nest, tile, order)
                for place, value in writes:
                    nest.write(place, nest.get(value, lane_type(place.dtype)))
                for accumulator, state in held.items():
                    accumulator.add(nest, state)
            for accumulator, state in held.items():
                if states is None:
                    accumulator.finish(nest, state)
                elif state != (slot := states.slot(accumulator, nest)):
                    self.code(f"{slot} = {state};")

    def slots(self, tile: Tile, kept: Axes, lane: Axis | None) -> tuple[Index, Size]:
        """Numbers the accumulators of a tile: one per position, or along `lane` per vector."""
        layout, lanes = ending_with(kept, lane), self.costs.lanes
        shape = [round_up(tile.extent(a), lanes) if a is lane else tile.extent(a) for a in layout]
        count = floor_div(product(shape), lanes) if lane in kept else product(shape)
        return tile.relative(layout, contiguous_strides(shape)), count

    def start_states(
        self, tile: Tile, kept: Axes, lane: Axis | None, accumulators: Sequence[Accumulator]
    ) -> States:
        index, count = self.slots(tile, kept, lane)
        arrays = {each: self.scratch.reserve("states", each.type, count) for each in accumulators}
        for each, array in arrays.items():
            self.code(f"for (i64 i = 0; i < {c_size(count)}; i++) {array}[i] = {each.start('i')};")
        return States(arrays, index, self.costs.lanes if lane in kept else 1)

    def finish_states(self, tile: Tile, kept: Axes, lane: Axis | None, states: States) -> None:
        with self.each(tile, ending_with(kept, lane), lane if lane in kept else None) as nest:
            for accumulator in states.arrays:
                accumulator.finish(nest, states.slot(accumulator, nest))

    def keep(
        self,
        stem: str,
        value: Value,
        tile: Tile,
        layout: Axes,
        dense: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Place:
        """Computes a tile of the value into scratch memory."""
        place = self.scratch.array(stem, dtype or self.held_as(value), tile, layout, dense)
        self.fill(place, value, tile, layout)
        return place

    def fill(self, place: Place, value: Value, tile: Tile, layout: Axes) -> None:
        source = self.places.get(plain(value))
        if (
            source
            and place.padded
            and place.dtype == lane_type(source.dtype)
            and self._can_turn(source, tile, place.padded)
        ):
            self._transpose(place, source, tile)
            return
        self.find_gathers([value], tile)
        lane = self.best_lane(value, tile, layout, [place])
        self.sweep(tile, self.loop_order(layout, lane, [value]), lane, [(place, value)])

    def best_lane(
        self, value: Value, tile: Tile, axes: Axes, written: Sequence[Place] = ()
    ) -> Axis | None:
        costs = self.costs.sweep(Nest(axes), [value], written, self.places, tile, axes)
        return min(costs, key=costs.__getitem__)

    def loop_order(self, axes: Axes, lane: Axis | None, roots: Sequence[Value]) -> Axes:
        """The lanes go innermost, unless other loops can then share the offsets of a gather."""
        read = [self.places[v] for v in needed(roots, self.places) if v in self.places]
        lookups = [v for place in read for v in place.index.lookups if lane in v.axes]
        sharing = without(axes, [axis for v in lookups for axis in v.axes]) if lookups else ()
        unread = without(sharing, [axis for place in read for axis in place.index.axes])
        return ending_with(axes, lane, *without(sharing, unread), *unread)

    def find_gathers(self, roots: Sequence[Value], tile: Tile) -> None:
        """Gives each gather from an on-chip result its place."""
        for value in walk(roots, stop=lambda value: isinstance(value, Stage)):
            if isinstance(value, Gather) and value not in self.places:
                source = self.places[value.value]
                if len(value.over) > 1:
                    layout = ending_with(value.value.axes, *value.over)
                    source = self.keep("flat", value.value, tile, layout, dense=True)
                self.places[value] = gathered(value, source)

    def _within_reach(
        self, roots: Sequence[Value], tile: Tile, lane: Axis | None
    ) -> Mapping[Value, Place]:
        """The places to read from, with those that lie across the lanes turned round."""
        turned = {}
        for value in needed(roots, self.places):
            place = self.places.get(value)
            if lane and place and self.costs.transposes(place, tile, lane):
                if (place, lane) not in self._turned:
                    self._turned[place, lane] = self._turn(value, place, tile, lane)
                turned[value] = self._turned[place, lane]
        return {**self.places, **turned}

    def _can_turn(self, place: Place, tile: Tile, lane: Axis) -> bool:
        is_plain = place.dtype in (lane_type(place.dtype), *_TRANSPOSABLE)
        is_across = place.unit_axis(tile) and place.index.stride(lane) not in (0, 1)
        return bool(is_plain and is_across and not place.index.lookups)

    def _turn(self, value: Value, place: Place, tile: Tile, lane: Axis) -> Place:
        axes, unit = place.index.axes, place.unit_axis(tile)
        if not self._can_turn(place, tile, lane):
            place = self.scratch.array(
                "widened", lane_type(place.dtype), tile, ending_with(axes, unit)
            )
            self.sweep(tile, ending_with(axes, unit), unit, [(place, value)])
        result = self.scratch.array(
            "turned", lane_type(place.dtype), tile, ending_with(axes, unit, lane)
        )
        self._transpose(result, place, tile)
        return result

    def _transpose(self, result: Place, source: Place, tile: Tile) -> None:
        unit, lane = source.unit_axis(tile), result.padded
        assert unit and lane
        with self.each(tile, without(result.index.axes, [unit, lane])) as nest:
            to = f"{result.address(nest.tile)}, {c_size(result.index.stride(unit))}"
            origin = f"{source.address(nest.tile)}, {c_size(source.index.stride(lane))}"
            shape = f"{c_size(tile.valid(lane))}, {c_size(tile.valid(unit))}"
            self.code(f"transpose_{element_name(source.dtype)}({to}, {origin}, {shape});")

    def _expressions(
        self,
        tile: Tile,
        axes: Axes,
        lane: Axis | None,
        places: Mapping[Value, Place],
        roots: Sequence[Value],
    ) -> Expressions:
        steps = (Vector(axis, self.costs.lanes if axis is lane else 1) for axis in axes)
        return Expressions(self.code, tile.within(steps), lane, places, self.held_as, roots)

    def _open(
        self, loops: contextlib.ExitStack, nest: Expressions, axes: Axes, later: Axes
    ) -> None:
        levels = {axis: nest.tile.indexing.levels(axis)[-1] for axis in (*axes, *later)}
        unbound = [axis for axis, level in levels.items() if level.counter != 0]
        nest.declare(unbound)
        for axis in (axis for axis in axes if levels[axis].counter != 0):
            loop = self.code.lanes_loop if axis is nest.lane else self.code.loop
            loops.enter_context(loop(levels[axis]))
            unbound.remove(axis)
            nest.declare(unbound)

    def _prefetch(self, nest: Expressions, tile: Tile, order: Axes) -> None:
        """Asks early for the large tensors that the task has not read yet."""
        for value, place in nest.read_along_lanes().items():
            if isinstance(value, Load) and place is self._memory[value]:
                distance = lookahead(place, tile, order, self.costs)
                is_cached = value in self._fetched and self.costs.volume(order, tile) < 1 << 18
                if distance and not is_cached:
                    self._fetched.add(value)
                    self.code(f"__builtin_prefetch({nest.address(place)} + {c_size(distance)});")

    def _hold(
        self, accumulator: Accumulator, nest: Expressions, states: States | None, loops: bool
    ) -> str:
        if states and not (loops and accumulator.is_small):
            return states.slot(accumulator, nest)
        state = self.code.name("state")
        if states:
            self.code(f"{accumulator.type} {state} = {states.slot(accumulator, nest)};")
        else:
            self.code(accumulator.declare(state))
        return state
