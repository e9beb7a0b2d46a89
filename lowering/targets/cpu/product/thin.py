"""A large factor times one vector or a few, as in a decoding step.

So few columns would leave most lanes empty. Instead the lanes follow the large factor through
memory, which is read once, in a few streams. Whatever unpacks it does so in registers.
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
    Index,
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
from lowering.schedule import Block, Dealt, Indexing, Place, Unrolled, Vector
from lowering.schedule.bundles import Bundle, ending_with
from lowering.schedule.places import needed
from lowering.sizes import ceil_div, is_static, round_up
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.machine import CACHE_LINE
from lowering.targets.cpu.prefetching import STREAMS
from lowering.targets.cpu.product.plan import ProductPlan
from lowering.targets.cpu.staging import CpuSweep, Staging, cached, filled

DEEPEST = 1 << 17  # so that the vectors stay in the cache
DEEPEST_ACROSS = 1 << 14  # beyond which so many short sums, added in turn, would lose digits
STRETCH = 512  # vectors that are summed from zero, likewise
MOST_SUMS = 4  # of different large factors, in one sweep
MOST_FIELDS = 8  # that one packed element holds
MOST_UNROLLED = 8  # multiplications of each row in a turn
PAGE = 4 << 10  # bytes
TASK_BYTES = 256 << 10  # of each large factor, so that the streams are long
_TYPES = (torch.float32, torch.int32)


@dataclass(frozen=True, eq=False, kw_only=True)
class ThinSweep(CpuSweep):
    layout: "Thin"

    @property
    def stretches(self) -> Block | None:
        return None if self.layout.is_across else self.block_along(self.layout.depth[0])


@dataclass(frozen=True)
class Thin:
    """With the lanes along the depth, registers hold a block of `height` by `width` sums.

    With the lanes across it, `height` steps of the depth are added at once to sums in memory.
    """

    large: tuple[Value, ...]  # a factor of each sum
    small: tuple[Value, ...]  # the other
    rows: Axis  # of the large factors
    lane: Axis
    depth: Axes  # with the finest last
    fields: Axes  # of the depth too: what the same packed element serves
    height: int
    columns: Axis | None = None  # of the small factors
    width: int = 1

    @property
    def is_across(self) -> bool:
        return self.lane is self.rows

    @property
    def itemsize(self) -> int:
        """Of the elements that the lanes read."""
        loads = (
            x for x in walk(self.large) if isinstance(x, Load) and self.lane in x.index.strides
        )
        return max(loads, key=lambda load: len(load.axes), default=self.large[0]).dtype.itemsize

    def rows_per_task(self, costs: Costs, shares: int) -> int:
        """The rows make a multiple of so many tasks."""
        if self.is_across:
            return PAGE // self.itemsize
        rows = costs.volume([self.rows])
        tasks = round_up(ceil_div(rows * self._row_bytes(costs), TASK_BYTES), shares)
        return round_up(ceil_div(rows, tasks), max(costs.lanes, self.height))

    def _row_bytes(self, costs: Costs) -> int:
        return costs.volume(self.depth) * self.itemsize

    def _is_dealt(self, tile: Staging) -> bool:
        """Whether each row of a block starts a stream of its own. Neighbours make short ones."""
        rows = tile.costs.volume([self.rows], tile.tile) // self.height
        return not self.is_across and rows > 1 and rows * self._row_bytes(tile.costs) >= 2 * PAGE

    def sweep(self, stages: Sequence[Stage], tile: Staging) -> ThinSweep:
        kept, inner = stages[0].axes, tile.within(())
        copies = {x: self._copy(x, inner) for x in self.small if not self._is_ready(x, inner)}
        inner.places |= {value: filled(copy) for value, copy in copies.items()}
        steps = [Vector(axis, 1) for axis in kept if axis not in (self.rows, self.columns)]
        steps += self._steps_across(tile) if self.is_across else self._steps_along(tile)
        steps += [Unrolled(axis, 1) for axis in (*self.fields, self.columns) if axis]
        roots = [operand for stage in stages for operand in stage.operands]
        read = (value for value in needed(roots, inner.places) if value in inner.places)
        layout = ending_with(kept, self.columns, self.rows)
        results = {stage: tile.place("sums", stage.dtype, layout) for stage in stages}
        reads = {value: self._prefetched(inner.places[value], tile) for value in read}
        tile.places.update(results.items())
        return ThinSweep(
            members=tuple(stages),
            steps=tuple(steps),
            reads=reads,
            results={stage: (place,) for stage, place in results.items()},
            copies=tuple(copies.values()),
            lane=self.lane,
            layout=self,
        )

    def _steps_across(self, tile: Staging) -> list[Vector]:
        *outer, inner = self.depth
        return [
            *(Vector(axis, 1) for axis in outer),
            Block(inner, self.height),
            Vector(self.rows, tile.costs.lanes),
            Unrolled(inner, 1),
        ]

    def _steps_along(self, tile: Staging) -> list[Vector]:
        return [
            (Dealt if self._is_dealt(tile) else Block)(self.rows, self.height),
            *([Block(self.columns, self.width)] if self.columns else []),
            *self._stretches(tile),
            *(Vector(axis, 1) for axis in self.depth[:-1]),
            *self._lines(tile),
            Unrolled(self.rows, 1),
        ]

    def _stretches(self, tile: Staging) -> list[Block]:
        outer, costs = self.depth[0], tile.costs
        each = costs.vectors((*self.depth[1:], *self.fields), None, self.lane)
        size = ceil_div(STRETCH, each) * (costs.lanes if outer is self.lane else 1)
        length = tile.tile.extent(outer)
        return [] if is_static(length) and length <= size else [Block(outer, size)]

    def _lines(self, tile: Staging) -> list[Vector]:
        """Narrow elements take several vectors in each turn, which share one prefetch."""
        lanes, stretch = tile.costs.lanes, tile.tile.within(self._stretches(tile))
        most = min(
            CACHE_LINE // self.itemsize // lanes, MOST_UNROLLED // self.width // volume(self.fields)
        )
        for count in (each for each in (8, 4, 2) if each <= most):
            line = Vector(self.lane, count * lanes)
            if not stretch.within([line])[self.lane].is_ragged:
                return [line, Unrolled(self.lane, lanes)]
        return [Vector(self.lane, lanes)]

    def _is_ready(self, small: Value, tile: Staging) -> bool:
        place = tile.places.get(small)
        is_along = place and place.index.stride(self.lane) in (0, 1)
        return bool(place and is_along and place.dtype in _TYPES and not place.index.lookups)

    def _copy(self, small: Value, tile: Staging) -> CpuSweep:
        """It lasts from task to task, unless it comes from one of the task's own results."""
        layout = ending_with(small.axes, *self.depth[:-1], *self.fields, self.depth[-1])
        copy = tile.keep("vectors", small, layout)
        return copy if any(isinstance(x, Stage) for x in walk([small])) else cached(copy)

    def _prefetched(self, place: Place, tile: Staging) -> Place:
        """Each stream asks for its own share of the next page's worth."""
        index, run = place.index, (self.rows,) if self.is_across else self.depth
        stride = index.stride(self.depth[-1] if self.is_across else self.rows)
        if index.stride(self.lane) != 1 or stride == 0 or place.padded or index.lookups:
            return place
        length = tile.costs.volume(run, tile.tile)
        share = PAGE // self.height // place.dtype.itemsize
        later = ceil_div(share, length) * stride
        if not self._is_dealt(tile):
            return replace(place, ahead=later * self.height)
        return replace(place, ahead=share if length > 2 * share else later)


def thin_sums(
    bundle: Bundle, places: Mapping[Value, Place], costs: Costs, tile: Indexing
) -> Thin | None:
    """The layout, if the bundle is nothing but products of matrices with vectors."""
    terms = [x.value for x in bundle.stages if isinstance(x, Reduce) and x.reducer is SUM]
    if bundle.stores or not 0 < len(terms) == len(bundle.stages) <= MOST_SUMS or scans_used(terms):
        return None
    uses = Counter(x for value in needed(terms, places) for x in value.operands)
    if any(x in places or uses[x] or x.dtype not in _TYPES or not _factors(x) for x in terms):
        return None
    pairs = (sorted(_factors(term), key=lambda x: costs.volume(x.axes)) for term in terms)
    small, large = zip(*pairs)
    shared = without(bundle.kept, (axis for value in small for axis in value.axes))
    rows = [a for a in shared if tile.extent(a) != 1 and all(a in x.axes for x in large)]
    # A count is costly enough to make up for lanes that stay empty.
    shallowest = 2 * costs.lanes if is_multiplication(terms[0]) else costs.lanes // 2
    if not rows or costs.volume(bundle.over) < shallowest:
        return None
    if any(not set(bundle.over) <= set(value.axes) for value in small):
        return None
    lane = _unit_axis(large, bundle.over, places, costs)
    if lane not in rows:
        return _along(large, small, rows[-1], lane, bundle.over, costs)
    fields = packed_fields(large, bundle.over)
    depth = without(bundle.over, fields)
    is_wide = costs.volume([lane], tile) >= 2 * costs.lanes
    if not (depth and is_wide and costs.volume(depth) <= DEEPEST_ACROSS):
        return None
    return Thin(large, small, lane, lane, depth, fields, STREAMS)


def thin_product(
    dot: Dot, plan: ProductPlan, places: Mapping[Value, Place], costs: Costs
) -> Thin | None:
    is_plain = type(dot) is Dot and dot.dtype in _TYPES and not dot.groups
    if not is_plain or costs.volume(dot.over) < 2 * costs.lanes:
        return None
    large, small = (unbroadcast(plan.scalars),), (unbroadcast(plan.panel),)
    lane = _unit_axis(large, dot.over, places, costs)
    if not (thin := _along(large, small, plan.rows, lane, dot.over, costs)):
        return None
    # What has to be unpacked meets as many columns as the registers allow.
    usual = max(costs.lanes // 4, 2)
    columns, widest = costs.volume([plan.columns]), usual if large[0] in places else 2 * usual
    width = ceil_div(columns, ceil_div(columns, widest))
    return replace(thin, columns=plan.columns, width=width, height=2 if width > usual else STREAMS)


def is_multiplication(term: Value) -> bool:
    return isinstance(term, Map) and term.op == "mul"


def packed_fields(factors: Sequence[Value], depth: Axes) -> Axes:
    """The few steps of the depth that the same element of the largest tensor serves."""
    loads = [x for x in walk(factors) if isinstance(x, Load) and not x.index.lookups]
    stepped = max((load.axes for load in loads), key=len, default=depth)
    fields = tuple(axis for axis in without(depth, stepped) if is_static(axis.size))
    return fields if volume(fields) <= MOST_FIELDS else ()


def _factors(term: Value) -> list[Value]:
    match term:
        case Map("mul", factors) | Map("popcount", (Map("and" | "or" | "xor", factors),)):
            return list(map(unbroadcast, factors))
    return []


def _unit_axis(
    large: Sequence[Value], over: Axes, places: Mapping[Value, Place], costs: Costs
) -> Axis | None:
    """Along which the bulk of every factor lies."""
    found: set[Axis | None] = set()
    for factor in large:
        read = [places[value].index for value in needed([factor], places) if value in places]
        direct = [i for i in read if not any(set(over) & set(x.axes) for x in i.lookups)]
        bulk = max(direct, key=lambda index: costs.volume(index.axes), default=Index())
        found.add(next((axis for axis, stride in bulk.strides.items() if stride == 1), None))
    return found.pop() if len(found) == 1 else None


def _along(
    large: tuple[Value, ...],
    small: tuple[Value, ...],
    rows: Axis,
    lane: Axis | None,
    over: Axes,
    costs: Costs,
) -> Thin | None:
    depth = costs.volume(over)
    if not lane or lane not in over or depth > DEEPEST or 2 * costs.volume([lane]) < costs.lanes:
        return None
    fields = without(packed_fields(large, over), [lane])
    is_short = depth <= 8 * costs.lanes  # so that adding up the lanes weighs more
    is_light = is_short and len(large) == 1 and isinstance(large[0], Load)
    is_light = is_light and not large[0].indices[0].lookups
    height = 2 * STREAMS if is_light else STREAMS if len(large) <= 2 else STREAMS // 2
    return Thin(large, small, rows, lane, ending_with(without(over, fields), lane), fields, height)
