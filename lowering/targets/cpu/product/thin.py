"""A large factor times one vector or a few, as in a decoding step.

So few columns would leave most lanes empty, so the lanes run along the depth instead. A block of
sums stays in registers, and the large factor is read once: whatever unpacks it does so on the way.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from lowering.ir import (
    SUM,
    Axes,
    Axis,
    Dot,
    Load,
    Map,
    Reduce,
    Stage,
    Value,
    scans_used,
    volume,
    walk,
    without,
)
from lowering.passes.broadcast import unbroadcast
from lowering.schedule import Block, Indexing, Place, Unrolled, Vector
from lowering.schedule.bundles import Bundle, ending_with
from lowering.schedule.places import needed
from lowering.sizes import ceil_div, exact_quotient, is_static
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.machine import CACHE_LINE
from lowering.targets.cpu.product.plan import ProductPlan
from lowering.targets.cpu.staging import CpuSweep, Staging, cached, filled

DEEPEST = 1 << 17  # so that the vectors stay in the cache
MOST_SUMS = 4  # of different large factors, in one sweep
MOST_FIELDS = 8  # that one packed element holds
STRETCH = 512  # vectors that are summed from zero, so that no digits are lost
MOST_UNROLLED = 8  # vectors of each row, times columns
AHEAD_BYTES = 4 << 10
_TYPES = (torch.float32, torch.int32)


@dataclass(frozen=True, eq=False, kw_only=True)
class ThinSweep(CpuSweep):
    layout: "Thin"

    @property
    def stretches(self) -> Vector | None:
        blocks = (step for step in self.steps or () if isinstance(step, Block))
        return next((step for step in blocks if step.axis in self.layout.depth), None)


@dataclass(frozen=True)
class Thin:
    large: tuple[Value, ...]  # a factor of each sum
    small: tuple[Value, ...]  # the other
    rows: Axis  # of the large factors
    depth: Axes  # which ends with the axis in the lanes
    fields: Axes  # of the depth too: what the same packed element serves
    height: int
    columns: Axis | None = None  # of the small factors
    width: int = 1

    def sweep(self, stages: Sequence[Stage], tile: Staging) -> ThinSweep:
        lane, kept = self.depth[-1], stages[0].axes
        block = [(self.rows, self.height), *([(self.columns, self.width)] if self.columns else [])]
        inner = tile.within(())
        copies = {x: self._copy(x, inner) for x in self.small if not self._is_ready(x, inner)}
        inner.places |= {value: filled(copy) for value, copy in copies.items()}
        steps = [
            *(Vector(axis, 1) for axis in without(kept, dict(block))),
            *(Block(axis, size) for axis, size in block),
            *self._stretches(tile),
            *(Vector(axis, 1) for axis in self.depth[:-1]),
            *self._along_lanes(tile),
            *(Unrolled(axis, 1) for axis in (self.rows, *self.fields, self.columns) if axis),
        ]
        roots = [operand for stage in stages for operand in stage.operands]
        read = (value for value in needed(roots, inner.places) if value in inner.places)
        reads = {value: self._prefetched(inner.places[value], tile.costs) for value in read}
        layout = ending_with(kept, self.columns, self.rows)
        results = {stage: tile.place("sums", stage.dtype, layout) for stage in stages}
        tile.places.update(results.items())
        return ThinSweep(
            members=tuple(stages),
            steps=tuple(steps),
            reads=reads,
            results={stage: (place,) for stage, place in results.items()},
            copies=tuple(copies.values()),
            lane=lane,
            layout=self,
        )

    def _is_ready(self, small: Value, tile: Staging) -> bool:
        place = tile.places.get(small)
        is_along = place and place.index.stride(self.depth[-1]) in (0, 1)
        return bool(place and is_along and place.dtype in _TYPES and not place.index.lookups)

    def _copy(self, small: Value, tile: Staging) -> CpuSweep:
        """It lasts from task to task, unless it comes from one of the task's own results."""
        layout = ending_with(small.axes, *self.depth[:-1], *self.fields, self.depth[-1])
        copy = tile.keep("vectors", small, layout)
        return copy if any(isinstance(x, Stage) for x in walk([small])) else cached(copy)

    def _along_lanes(self, tile: Staging) -> list[Vector]:
        """Narrow elements take several vectors in each turn, which share one prefetch."""
        lane, lanes = self.depth[-1], tile.costs.lanes
        length = tile.tile[lane].valid
        loads = (x for x in walk(self.large) if isinstance(x, Load) and lane in x.index.strides)
        itemsize = max((load.dtype.itemsize for load in loads), default=4)
        most = min(CACHE_LINE // itemsize // lanes, MOST_UNROLLED // self.width)
        for count in (each for each in (8, 4, 2) if each <= most):
            if exact_quotient(length, count * lanes) is not None:
                return [Vector(lane, count * lanes), Unrolled(lane, lanes)]
        return [Vector(lane, lanes)]

    def _stretches(self, tile: Staging) -> list[Block]:
        outer, lane, costs = self.depth[0], self.depth[-1], tile.costs
        each = costs.vectors((*self.depth[1:], *self.fields), None, lane)
        size = ceil_div(STRETCH, each) * (costs.lanes if outer is lane else 1)
        length = tile.tile.extent(outer)
        return [] if is_static(length) and length <= size else [Block(outer, size)]

    def _prefetched(self, place: Place, costs: Costs) -> Place:
        """Each row asks for its own part of a later block."""
        index, size = place.index, place.dtype.itemsize
        stride = index.stride(self.rows)
        is_streamed = index.stride(self.depth[-1]) == 1 and stride != 0 and place.padded is None
        if not is_streamed or index.lookups:
            return place
        blocks = ceil_div(AHEAD_BYTES, self.height * costs.volume(self.depth) * size)
        return replace(place, ahead=blocks * self.height * stride)


def thin_sums(
    bundle: Bundle, places: Mapping[Value, Place], costs: Costs, tile: Indexing
) -> Thin | None:
    """The layout, if the bundle is nothing but products of matrices with vectors."""
    terms = [x.value for x in bundle.stages if isinstance(x, Reduce) and x.reducer is SUM]
    if bundle.stores or not 0 < len(terms) == len(bundle.stages) <= MOST_SUMS or scans_used(terms):
        return None
    uses = Counter(x for value in needed(terms, places) for x in value.operands)
    pairs = [_factors(term) for term in terms if term not in places and not uses[term]]
    if len(pairs) < len(terms) or not all(pairs):
        return None
    pairs = [sorted(map(unbroadcast, pair), key=lambda x: costs.volume(x.axes)) for pair in pairs]
    small, large = zip(*pairs)
    shared = without(bundle.kept, (axis for value in small for axis in value.axes))
    rows = [a for a in shared if tile.extent(a) != 1 and all(a in x.axes for x in large)]
    if not rows or any(value.dtype not in _TYPES for value in terms):
        return None
    if any(not set(bundle.over) <= set(value.axes) for value in small):
        return None
    # A count is costly enough to make up for lanes that stay empty.
    shallowest = costs.lanes // 2 if not is_multiplication(terms[0]) else 2 * costs.lanes
    if costs.volume(bundle.over) < shallowest:
        return None
    return _laid_out(large, small, rows[-1], bundle.over, places, costs)


def is_multiplication(term: Value) -> bool:
    return isinstance(term, Map) and term.op == "mul"


def _factors(term: Value) -> tuple[Value, ...]:
    match term:
        case Map("mul", factors) | Map("popcount", (Map("and" | "or" | "xor", factors),)):
            return factors
    return ()


def thin_product(
    dot: Dot, plan: ProductPlan, places: Mapping[Value, Place], costs: Costs
) -> Thin | None:
    if type(dot) is not Dot or dot.dtype not in _TYPES or dot.groups:
        return None
    if costs.volume(dot.over) < 2 * costs.lanes:
        return None
    large, small = unbroadcast(plan.scalars), unbroadcast(plan.panel)
    if not (thin := _laid_out((large,), (small,), plan.rows, dot.over, places, costs)):
        return None
    # What has to be unpacked meets as many columns as the registers allow.
    columns, is_unpacked = costs.volume([plan.columns]), large not in places
    widest = (costs.lanes // 4 if costs.lanes > 4 else 2) * (2 if is_unpacked else 1)
    width = ceil_div(columns, ceil_div(columns, widest))
    height = 2 if width > max(costs.lanes // 4, 2) else 4
    return replace(thin, columns=plan.columns, width=width, height=height)


def _laid_out(
    large: tuple[Value, ...],
    small: tuple[Value, ...],
    rows: Axis,
    over: Axes,
    places: Mapping[Value, Place],
    costs: Costs,
) -> Thin | None:
    """None unless the bulk of each large factor lies along the depth."""
    lanes = set()
    for factor in large:
        read = [places[value].index for value in needed([factor], places) if value in places]
        direct = [i for i in read if not any(set(over) & set(x.axes) for x in i.lookups)]
        if not (bulk := max(direct, key=lambda index: costs.volume(index.axes), default=None)):
            return None
        lanes.add(next((axis for axis in over if bulk.stride(axis) == 1), None))
    lane, depth = lanes.pop(), costs.volume(over)
    if lanes or not lane or depth > DEEPEST:
        return None
    if 2 * costs.volume([lane]) < costs.lanes:
        return None
    fields = without(packed_fields(large, over), [lane])
    is_short = depth <= 8 * costs.lanes and len(large) == 1  # so adding up the lanes weighs more
    is_plain = all(isinstance(x, Load) for x in large)
    height = 8 if is_short and is_plain else 4 if len(large) <= 2 else 2
    return Thin(large, small, rows, ending_with(without(over, fields), lane), fields, height)


def packed_fields(factors: Sequence[Value], depth: Axes) -> Axes:
    """The few steps of the depth that the same element of the largest tensor serves."""
    loads = [x for x in walk(factors) if isinstance(x, Load) and not x.index.lookups]
    stepped = max((load.axes for load in loads), key=len, default=depth)
    fields = tuple(axis for axis in without(depth, stepped) if is_static(axis.size))
    return fields if volume(fields) <= MOST_FIELDS else ()
