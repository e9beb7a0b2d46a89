"""Rough costs in cycles, by which a bundle picks the axis in its lanes and a topk its method."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence

from lowering.ir import (
    OPS,
    Axes,
    Axis,
    Broadcast,
    Const,
    Cutoff,
    InRange,
    Map,
    Scan,
    Scatter,
    Stage,
    TopK,
    Value,
    volume,
    without,
)
from lowering.schedule import Indexing, Place
from lowering.schedule.bundles import Bundle
from lowering.schedule.places import needed, unit_axis
from lowering.sizes import Size, Sizes, ceil_div, is_static, round_up

MOST_TRANSPOSED = 1 << 14  # elements per row
MOST_RANKS_IN_REGISTERS = 16
TRANSPOSITION = 4  # per vector
SCAN = 8  # along the lanes of one vector
SHORTEST_SORT = 48  # below which comparing all pairs is quicker
LONGEST_PACKED = 1024
FOLD = 12  # of the lanes of one vector


class Method(enum.Enum):
    """How a selection is made. The header of each, which `searches.py` names, describes it."""

    BEST = "the best so far in each lane"
    NETWORK = "an insertion network, with a row in each lane"
    LEADERS = "the same, of values whose positions are not in use"
    PACKED = "sorting networks on keys that hold their positions, with a row in each lane"
    ROW = "a bar from the bests of groups, then a sort of what passes"
    POOL = "a pool of candidates behind a rising bar"
    SORT = "a sort of the whole row"
    CUTOFF = "a quickselect by weight"

    @property
    def is_network(self) -> bool:
        return self in (Method.NETWORK, Method.LEADERS, Method.PACKED)

    @property
    def needs_rows(self) -> bool:
        """Whole, and in memory."""
        return self in (Method.ROW, Method.SORT, Method.CUTOFF)


class Costs:
    def __init__(self, lanes: int, sizes: Sizes, rows: Axes) -> None:
        self.lanes = lanes
        self._sizes = sizes
        self._rows = rows

    def estimate(self, size: Size) -> int:
        return self._sizes.hint(size)

    def even_tile(self, axis: Axis, most: int, step: int) -> int:
        """A tile of up to about `most`, in multiples of `step`, that cuts the axis evenly."""
        size = self.estimate(axis.size)
        if not is_static(axis.size):  # with room to grow, but not so much as to spread small rows
            return min(most - most % step, round_up(2 * size, step))
        return min(round_up(ceil_div(size, ceil_div(size, most)), step), size)

    def volume(self, axes: Iterable[Axis], tile: Indexing | None = None) -> int:
        if not tile:
            return math.prod(self.estimate(axis.size) for axis in axes)
        return math.prod(min(self.estimate(tile.extent(a)), self.estimate(a.size)) for a in axes)

    def vectors(self, axes: Axes, tile: Indexing | None, lane: Axis | None) -> int:
        along = ceil_div(self.volume([lane], tile), self.lanes) if lane in axes else 1
        return along * self.volume((axis for axis in axes if axis is not lane), tile)

    def transposes(self, place: Place, tile: Indexing, lane: Axis | None) -> bool:
        """Whether to turn the tile round in scratch memory, rather than gather each vector."""
        unit = unit_axis(place, tile)
        if lane is None or unit is None or place.index.lookups:
            return False
        sides = (self.volume([unit], tile), self.volume([lane], tile))
        return (
            place.index.stride(lane) not in (0, 1)
            and min(sides) * 2 >= self.lanes
            and self.volume(without(place.index.axes, self._rows), tile) <= MOST_TRANSPOSED
        )

    def sweep(
        self,
        bundle: Bundle,
        roots: Sequence[Value],
        written: Iterable[Place],
        places: Mapping[Value, Place],
        tile: Indexing,
        lanes: Iterable[Axis],
    ) -> dict[Axis | None, float]:
        """The cost of computing the roots and writing them, with each of the axes in the lanes."""
        values, written = needed(roots, places), list(written)
        lookups = [v for value in values if value in places for v in places[value].index.lookups]
        hoisted = needed(lookups, places)
        read = {places[value]: value in hoisted for value in values if value in places}
        work = sum(_work(value) for value in values if value not in places)
        scans = [value for value in values if isinstance(value, Scan) and value not in places]
        candidates: list[Axis | None] = [axis for axis in lanes if tile.extent(axis) != 1]
        costs: dict[Axis | None, float] = {}
        for lane in reversed(candidates or [None]):  # the innermost wins a tie
            vectors = self.vectors(bundle.axes, tile, lane)
            costs[lane] = vectors * (work + sum(self._access(p, tile, lane) for p in written))
            for place, is_hoisted in read.items():
                if lane and self.transposes(place, tile, lane):
                    squares = (
                        self.vectors(place.index.axes, tile, a)
                        for a in (lane, unit_axis(place, tile))
                    )
                    costs[lane] += vectors + TRANSPOSITION * max(squares)
                else:
                    times = self.vectors(place.index.axes, tile, lane) if is_hoisted else vectors
                    costs[lane] += times * self._access(place, tile, lane)
            costs[lane] += SCAN * vectors * sum(lane in scan.over for scan in scans)
            if lane in bundle.over:
                costs[lane] += FOLD * len(bundle.stages) * self.volume(bundle.kept, tile)
        return costs

    def choose(
        self,
        bundle: Bundle,
        places: Mapping[Value, Place],
        tile: Indexing,
        is_streamed: bool = False,
    ) -> tuple[Axis | None, Method | None]:
        written = [places[store] for store in bundle.stores]
        sweeps = self.sweep(bundle, bundle.roots, written, places, tile, bundle.axes)
        if any(isinstance(stage, Cutoff) for stage in bundle.stages):
            return bundle.over[0], Method.CUTOFF
        topk = bundle.topk
        if topk is None or topk.k == 1:
            lane = min(sweeps, key=sweeps.__getitem__)
            if _only_scatters(bundle, lane, places):
                return None, None
            return lane, Method.BEST if topk else None
        methods = [Method.POOL, *([] if is_streamed else [Method.ROW, self._network(topk)])]
        if (
            not is_streamed
            and topk.k == volume(topk.over)
            and self.estimate(topk.k) >= SHORTEST_SORT
        ):
            methods = [Method.SORT]
        options = {
            (lane, method): cost + self._selecting(bundle, tile, lane, method)
            for lane, cost in (sweeps | {None: 2 * self.lanes * max(sweeps.values())}).items()
            for method in methods
        }
        return min(options, key=options.__getitem__)

    def per_row(self, method: Method, length: int, k: int) -> float:
        if method is Method.NETWORK:
            return 1.5 * length * (k + 1) / self.lanes
        if method is Method.PACKED:
            return (4 + 0.15 * k) * length / self.lanes + 3 * k
        if method is Method.SORT:
            return 200 + 1.5 * length * math.log2(length)
        if method is Method.ROW:
            spills = length > 1 << 16  # so the second reading comes from further away
            return 200 + (20 + 160 / self.lanes) * k + (8 if spills else 3) * length / self.lanes
        return 300 + 40 * k * (1 + math.log(max(length / k, 1))) + length / self.lanes

    def _network(self, topk: TopK) -> Method:
        """Small integers would lose all their bits to their positions."""
        k, length = self.estimate(topk.k), self.volume(topk.over)
        pays = topk.dtype.is_floating_point and k >= 3 and 4 * k <= length <= LONGEST_PACKED
        return Method.PACKED if pays else Method.NETWORK

    def _selecting(
        self, bundle: Bundle, tile: Indexing, lane: Axis | None, method: Method
    ) -> float:
        assert bundle.topk
        k, rows = bundle.topk.k, self.volume(bundle.kept, tile)
        is_along_row = lane is None or lane is bundle.over[-1]
        if method.is_network:
            if lane not in bundle.kept or not is_static(k) or k > MOST_RANKS_IN_REGISTERS:
                return math.inf
            rows = self.vectors(bundle.kept, tile, lane) * self.lanes
        elif not (is_along_row or (method is Method.POOL and lane in bundle.kept)):
            return math.inf
        share = self.volume(bundle.over, tile) / self.volume(bundle.over)
        return rows * share * self.per_row(method, self.volume(bundle.over), self.estimate(k))

    def _access(self, place: Place, tile: Indexing, lane: Axis | None) -> float:
        if lane is None or lane not in place.index.axes:
            return 0.5
        is_gathered = any(lane in lookup.axes for lookup in place.index.lookups)
        stride = place.index.stride(lane)
        if stride == 1 and not is_gathered:
            return 1
        strides = [stride, *(s for v, s in place.index.lookups.items() if lane in v.axes)]
        is_far = max(abs(self.estimate(s)) for s in strides) > 64  # a cache line for each lane
        return (4 if is_far else 1.25) * min(self.lanes, self.volume([lane], tile))


def is_costly(value: Value) -> bool:
    return isinstance(value, Scan) or (isinstance(value, Map) and OPS[value.op].costly)


def _only_scatters(bundle: Bundle, lane: Axis | None, places: Mapping[Value, Place]) -> bool:
    """Whether the lanes would have nothing to do together, before they write one by one."""
    computed = (x for x in needed(bundle.roots, places) if x not in places)
    return (
        not bundle.stages
        and all(isinstance(x, Scatter) and lane in x.over for x in bundle.stores)
        and all(isinstance(x, Const | Broadcast | InRange) for x in computed)
    )


def _work(value: Value) -> float:
    return 6 if is_costly(value) else 1 if isinstance(value, Stage) else 0.5
