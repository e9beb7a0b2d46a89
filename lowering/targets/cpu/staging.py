"""Brings what a sweep reads within reach of its lanes, by copies into scratch memory."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from lowering.ir import Axes, Axis, Gather, Kernel, Load, Scan, Value, walk, without
from lowering.passes.broadcast import unbroadcast
from lowering.schedule import Block, Constraint, Indexing, Place, Sweep, Vector
from lowering.schedule.bundles import Bundle, ending_with
from lowering.schedule.places import ScratchLayout, gathered, memory_places, needed, unit_axis
from lowering.targets.cpu.costs import Costs, Method
from lowering.targets.cpu.prefetching import lookahead, next_tile
from lowering.targets.cpu.text import Narrowing, lane_type

S = TypeVar("S", bound=Sweep)
_TRANSPOSABLE = (torch.float16, torch.bfloat16, torch.int8)  # besides the types that vectors hold
MOST_CACHED = 1 << 18  # elements of a tile that a later sweep still finds in the cache


@dataclass(frozen=True, eq=False)
class CpuSweep(Sweep):
    lane: Axis | None = None
    method: Method | None = None

    def block_along(self, axis: Axis) -> Block | None:
        blocks = (step for step in self.steps or () if isinstance(step, Block))
        return next((step for step in blocks if step.axis is axis), None)


class Staging:
    """Knows where each value can be found, within one tile."""

    def __init__(self, kernel: Kernel, costs: Costs, held_as: Narrowing, tile: Indexing) -> None:
        self.costs = costs
        self.held_as = held_as
        self.tile = tile
        self.places = memory_places(kernel)
        self._scratch = ScratchLayout(costs.lanes)
        self._fetched: set[Value] = set()
        self._turned: dict[tuple[Place, Axis], CpuSweep] = {}

    def within(self, constraints: Sequence[Constraint]) -> Staging:
        """For a smaller tile. What is put in scratch memory for that is not known here."""
        inner = copy.copy(self)
        inner.tile, inner.places, inner._turned = self.tile.within(constraints), {**self.places}, {}
        return inner

    def place(self, stem: str, dtype: torch.dtype, layout: Axes, **options: bool) -> Place:
        return self._scratch.place(stem, dtype, self.tile, layout, **options)

    def sweep(
        self, order: Axes, lane: Axis | None, roots: Sequence[Value], **fields: Any
    ) -> CpuSweep:
        """It reads the places that lie across the lanes from copies that are turned round."""
        reads, copies, values = {}, [], needed(roots, self.places)
        for scan in (each for each in values if isinstance(each, Scan) and each not in self.places):
            order = ending_with(order, *without(order, without(scan.axes, scan.over)))
        for value in (each for each in values if each in self.places):
            place = self.places[value]
            if lane and self.costs.transposes(place, self.tile, lane):
                if (place, lane) not in self._turned:
                    self._turned[place, lane] = self._turn(value, place, lane)
                copies.append(self._turned[place, lane])
                place = filled(copies[-1])
            elif lane and isinstance(value, Load) and place.index.stride(lane) == 1:
                place = self._prefetched(value, place, order)
            reads[value] = place
        steps = tuple(Vector(axis, self.costs.lanes if axis is lane else 1) for axis in order)
        return CpuSweep(steps=steps, reads=reads, copies=tuple(copies), lane=lane, **fields)

    def routine(self, axes: Axes, reads: dict[Value, Place], **fields: Any) -> CpuSweep:
        """A call at each position along the axes."""
        steps = tuple(Vector(axis, 1) for axis in axes)
        return CpuSweep(steps=steps, reads=reads, in_place=True, **fields)

    def keep(
        self,
        stem: str,
        value: Value,
        layout: Axes,
        dense: bool = False,
        dtype: torch.dtype | None = None,
    ) -> CpuSweep:
        """Computes the tile of a value into scratch memory."""
        place = self.place(stem, dtype or self.held_as(value), layout, dense=dense)
        source = self.places.get(unbroadcast(value))
        is_alike = source and place.dtype == lane_type(source.dtype)
        if source and is_alike and place.padded and self._can_turn(source, place.padded):
            return self._transposed(value, source, place)
        lane = self.best_lane(value, layout, [place])
        order = self.loop_order(layout, lane, [value])
        return self.sweep(order, lane, [value], writes=((place, value),))

    def best_lane(self, value: Value, axes: Axes, written: Sequence[Place] = ()) -> Axis | None:
        costs = self.costs.sweep(Bundle(axes), [value], written, self.places, self.tile, axes)
        return min(costs, key=costs.__getitem__)

    def loop_order(self, axes: Axes, lane: Axis | None, roots: Sequence[Value]) -> Axes:
        """The lanes go innermost, unless other loops can then share the offsets of a gather."""
        read = [self.places[v] for v in needed(roots, self.places) if v in self.places]
        lookups = [v for place in read for v in place.index.lookups if lane in v.axes]
        sharing = without(axes, [axis for v in lookups for axis in v.axes]) if lookups else ()
        unread = without(sharing, [axis for place in read for axis in place.index.axes])
        return ending_with(axes, lane, *without(sharing, unread), *unread)

    def place_gathers(self, roots: Sequence[Value]) -> tuple[CpuSweep, ...]:
        """Gives each gather from an on-chip result its place. Returns the copies that it takes."""
        copies = []
        for value in walk(roots):
            scan = value.value if isinstance(value, Gather) else None
            if isinstance(scan, Scan) and scan not in self.places:
                copies.append(self.keep("scanned", scan, ending_with(scan.axes, *scan.over)))
                self.places[scan] = filled(copies[-1])
            if (
                isinstance(value, Gather)
                and value not in self.places
                and value.value in self.places
            ):
                source = self.places[value.value]
                if len(value.over) > 1:
                    layout = ending_with(value.value.axes, *value.over)
                    copies.append(self.keep("flat", value.value, layout, dense=True))
                    source = filled(copies[-1])
                self.places[value] = gathered(value, source)
        return tuple(copies)

    def _can_turn(self, place: Place, lane: Axis) -> bool:
        is_plain = place.dtype in (lane_type(place.dtype), *_TRANSPOSABLE)
        is_across = unit_axis(place, self.tile) and place.index.stride(lane) not in (0, 1)
        return bool(is_plain and is_across and not place.index.lookups)

    def _turn(self, value: Value, place: Place, lane: Axis) -> CpuSweep:
        axes, unit, dtype = place.index.axes, unit_axis(place, self.tile), lane_type(place.dtype)
        copies: tuple[Sweep, ...] = ()
        if not self._can_turn(place, lane):
            place = self.place("widened", dtype, ending_with(axes, unit))
            copies = (self.sweep(ending_with(axes, unit), unit, [value], writes=((place, value),)),)
        result = self.place("turned", dtype, ending_with(axes, unit, lane))
        return replace(self._transposed(value, place, result), copies=copies)

    def _transposed(self, value: Value, source: Place, result: Place) -> CpuSweep:
        turned = filter(None, [unit_axis(source, self.tile), result.padded])
        return self.routine(
            without(result.index.axes, turned), {value: source}, writes=((result, value),)
        )

    def _prefetched(self, load: Load, place: Place, order: Axes) -> Place:
        """Asks early for the large tensors that this task has not read yet, or the next will."""
        is_cached = load in self._fetched and self.costs.volume(order, self.tile) < MOST_CACHED
        if place.memory is not load.buffer:
            return place
        if is_cached:
            return replace(place, ahead=next_tile(place, self.tile, self.costs))
        self._fetched.add(load)
        return replace(place, ahead=lookahead(place, self.tile, order, self.costs))


def filled(copy: Sweep) -> Place:
    return copy.writes[0][0]


def cached(copy: S) -> S:
    """Made again only when the tile has moved along one of its axes."""
    return replace(copy, copies=tuple(map(cached, copy.copies)), is_cached=True)
