"""The two products on either side of a softmax, which share their tiles of queries and keys.

Many queries fill the lanes from end to end. Then the softmax never reduces across lanes, the
weights are made where the second product reads them, and keys and values are read where they lie.
With a few queries, as in a decoding step, the lanes run along the keys' own memory instead.
"""

import math
from dataclasses import dataclass, replace

from lowering.ir import Axes, Axis, Carry, Dot, Kernel, Value, without
from lowering.ir.dtypes import HALVES
from lowering.refusal import Refusal
from lowering.schedule import Constraint, Grid, Placement, Tiling
from lowering.schedule.places import memory_places
from lowering.sizes import Sizes, ceil_div, is_static
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.product.plan import Form, ProductPlan, lies_along, unit_axes
from lowering.targets.cpu.product.terms import special_term
from lowering.targets.cpu.product.thin import thin_product
from lowering.targets.cpu.product.tiling import register_block

QUERIES = 64  # of a task
KEYS = 64  # of a tile, whose scores then stay in the first-level cache
KEYS_FOR_FEW = 256
DEEPEST = 1024  # so that a task's queries stay in the cache


@dataclass(frozen=True)
class Chain:
    plans: dict[Dot, ProductPlan]
    constraints: tuple[Constraint, ...]


def plan_chain(placement: Placement, machine: Machine, costs: Costs, sizes: Sizes) -> Chain | None:
    """None unless the kernel has a product, and a fold that weighs values."""
    kernel = placement.kernel
    carry = next((stage for stage in kernel.stages if isinstance(stage, Carry)), None)
    if not (carry and kernel.dots and carry.axes != carry.axes_of(0)):
        return None
    return _Planner(kernel, placement, carry, machine, costs, sizes).chain()


@dataclass(frozen=True)
class _Planner:
    kernel: Kernel
    placement: Placement
    carry: Carry
    machine: Machine
    costs: Costs
    sizes: Sizes

    def chain(self) -> Chain:
        sharing = self._sharing_keys()
        queries = max(sharing, key=lambda axis: self.costs.estimate(axis.size))
        has_scores = any(not self.placement.pieces(dot) for dot in self.kernel.dots)
        in_lanes = has_scores and 2 * self.costs.estimate(queries.size) > self.costs.lanes
        plans = {dot: self._plan(dot, queries, in_lanes) for dot in self.kernel.dots}
        tiles = dict.fromkeys((*without(self.kernel.rows, sharing), *sharing), 1)
        tiles[queries] = self._tile(queries, QUERIES)
        for axis in without(sharing, [queries]):
            tiles[axis] = self.costs.even_tile(axis, max(QUERIES // self._count(tiles), 1), 1)
        *outer, keys = self.carry.over
        # Longer tiles repay a merge, unless a mask may leave little of them.
        is_few = self._count(tiles) <= self.costs.lanes and not self.carry.test
        tilings = [Tiling(axis, 1) for axis in outer]
        tilings.append(Tiling(keys, self._tile(keys, KEYS_FOR_FEW if is_few else KEYS)))
        return Chain(plans, (*(Grid(axis, size) for axis, size in tiles.items()), *tilings))

    def _sharing_keys(self) -> Axes:
        """The rows along which the same keys and values serve: the queries, and grouped heads."""
        shared = (self._factors(dot)[1] for dot in self.kernel.dots)
        rows = without(self.kernel.rows, (axis for factor in shared for axis in factor.axes))
        if not (rows := tuple(a for a in rows if all(a in dot.axes for dot in self.kernel.dots))):
            raise Refusal("no queries share both their keys and their values")
        return rows

    def _factors(self, dot: Dot) -> tuple[Value, Value]:
        """The queries or their weights, and then the keys or their values."""
        if self.placement.pieces(dot):
            return dot.left, dot.right
        keys = set(self.carry.over)
        for ours, theirs in (dot.factors, dot.factors[::-1]):
            if keys.isdisjoint(ours.axes) and keys <= set(theirs.axes):
                return ours, theirs
        raise Refusal("the softmax does not run along one side of the product")

    def _plan(self, dot: Dot, queries: Axis, in_lanes: bool) -> ProductPlan:
        ours, theirs = self._factors(dot)
        is_second = bool(self.placement.pieces(dot))
        if not is_second:
            self._check_scores(dot, in_lanes)
        side = self._width(theirs, dot) if is_second else self.carry.over[-1]
        plan = ProductPlan(ours, theirs, queries, side, False, keeps_panel=not is_second)
        if in_lanes:
            is_far = self.costs.volume(theirs.axes) > self.machine.cache_bytes // 4
            plan = replace(plan, is_narrow=lies_along(theirs, dot, side))
            plan = replace(plan, fetches_scalars=is_far and plan.reads_scalars_in_place(dot))
        elif not is_second and (
            thin := thin_product(dot, plan, memory_places(self.kernel), self.costs)
        ):
            return replace(plan, form=Form.ALONG_DEPTH, block=(thin.height, thin.width))
        else:
            plan = ProductPlan(theirs, ours, side, queries, False, keeps_panel=False)
            plan = replace(plan, form=Form.FEW_ROWS, fetches_panel=True)
        vectors = ceil_div(self._tile(plan.columns, QUERIES), self.costs.lanes)
        return replace(plan, block=register_block(self.machine, vectors, plan.rows))

    def _check_scores(self, dot: Dot, in_lanes: bool) -> None:
        if self.costs.volume(dot.over) > DEEPEST or not dot.dtype.is_floating_point:
            raise Refusal("the product is faster with tiles of its own")
        has_units = dot.left.dtype in HALVES and (
            dot.left.dtype in self.machine.library_types or special_term(dot, self.machine)
        )
        is_torchs = any("scaled_dot_product" in op for op in self.kernel.ops)
        if in_lanes and has_units and is_torchs:
            raise Refusal("torch's attention uses the processor's instructions for this type")

    def _width(self, values: Value, dot: Dot) -> Axis:
        own = without(dot.right_axes, self.kernel.rows)
        if not own:
            raise Refusal("the values have no axis of their own")
        return next((axis for axis in own if axis in unit_axes(values)), own[-1])

    def _tile(self, axis: Axis, most: int) -> int:
        if is_static(axis.size) and axis.size >= 4 * most:
            return most  # and not evenly, so that the tiles of a causal mask are square
        return self.costs.even_tile(axis, most, self.costs.lanes)

    def _count(self, tiles: dict[Axis, int]) -> int:
        return math.prod(min(size, self.costs.estimate(axis.size)) for axis, size in tiles.items())
