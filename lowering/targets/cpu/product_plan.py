"""How a product is tiled, and which of its factors fills the lanes.

That factor is copied into a panel, which a thread keeps for as long as its tiles share it. The
other is read where it lies if it can be. So a layer's weights are never packed when the batch is
the cheaper side to pack, and no copy outlives a call.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import filterfalse
from itertools import product as pairings

import torch

from lowering.ir import Axes, Axis, Dot, Kernel, Load, Value, without
from lowering.ir.dtypes import arithmetic_type
from lowering.refusal import Refusal
from lowering.schedules import Tiling
from lowering.sizes import Sizes, exact_quotient, is_static
from lowering.targets.cpu.costs import TRANSPOSITION, Costs, Method
from lowering.targets.cpu.expressions import needed
from lowering.targets.cpu.grouping import picker
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.nests import Nest, ending_with, is_part, product_is_read_once
from lowering.targets.cpu.places import memory_places

THIN = 16  # the most rows with which copying the other factor would be most of the work
THIN_DEPTH = 16
COPY = 8  # cycles per vector that comes from memory


class Form(enum.Enum):
    PLAIN = enum.auto()
    PAIRED = enum.auto()  # bfloat16, two steps of the depth at a time
    ALONG_DEPTH = enum.auto()  # few columns, so the lanes run along the depth instead
    FEW_ROWS = enum.auto()  # the panel is the large factor, and passes through in shallow tiles


@dataclass(frozen=True)
class ProductPlan:
    panel: Value
    scalars: Value
    columns: Axis  # of the panel, in the lanes
    rows: Axis  # of the scalars
    is_resident: bool  # whether a task holds its whole part of the product at once
    block: tuple[int, int] = (1, 1)  # the rows, and the vectors of columns, in registers
    tile_rows: int | None = None  # None for all
    tile_columns: int | None = None
    tile_depth: int | None = None
    keeps_panel: bool = True  # whole in depth, for the next tile
    form: Form = Form.PLAIN
    picker: Value | None = None  # picks the scalars' matrix for each column of a grouped product

    @property
    def stored_type(self) -> torch.dtype:
        """In which the scalars are read."""
        widens = self.form in (Form.PAIRED, Form.ALONG_DEPTH)
        return self.scalars.dtype if widens else arithmetic_type(self.scalars.dtype)

    def sums_layout(self, dot: Dot) -> Axes:
        last = (self.rows, self.columns)
        return ending_with(dot.axes, *(last[::-1] if self.form is Form.ALONG_DEPTH else last))

    def reads_scalars_in_place(self, dot: Dot) -> bool:
        return self.scalars.dtype == self.stored_type and lies_along(self.scalars, dot, dot.over[0])

    def tile(self, axis: Axis) -> int | None:
        return {self.rows: self.tile_rows, self.columns: self.tile_columns}.get(axis, 1)


def stream_order(plan: ProductPlan, axes: Axes, nests: list[Nest]) -> list[Tiling]:
    """The panel's axes go outermost, except that a topk must see each of its rows in order."""
    ranked = next((nest.over for nest in nests if nest.topk and nest.reads_product), ())
    ordered = [*sorted(without(axes, ranked), key=lambda a: a not in plan.panel.axes), *ranked]
    return [Tiling(axis, size) for axis in ordered if axis in axes and (size := plan.tile(axis))]


def lies_along(operand: Value, dot: Dot, axis: Axis) -> bool:
    """Whether the product can use the user's tensor as it is, stepping along `axis`."""
    if not isinstance(operand, Load) or len(dot.over) != 1:
        return False
    if not operand.index.lookups.keys() <= {picker(dot)}:
        return False
    return operand.index.stride(axis) == 1


class ProductPlanner:
    def __init__(
        self, kernel: Kernel, nests: list[list[Nest]], machine: Machine, costs: Costs, sizes: Sizes
    ) -> None:
        assert kernel.dot
        self._kernel, self._dot = kernel, kernel.dot
        self._readers = [nest for phase in nests for nest in phase if nest.reads_product]
        self._can_stream = product_is_read_once(kernel, nests)
        self._machine, self._costs, self._sizes = machine, costs, sizes
        self._lanes = costs.lanes
        self._depth = costs.volume(self._dot.over)
        self._cache = machine.cache_bytes // self._dot.dtype.itemsize  # in elements
        self._places = memory_places(kernel)

    def plan(self) -> ProductPlan:
        plans = [self._tiled(plan) for plan in self._layouts()]
        if not (feasible := [plan for plan in plans if self._is_feasible(plan)]):
            raise Refusal("the product is needed more than once, and would not fit in the cache")
        return min(feasible, key=self._cost)

    def _layouts(self) -> Iterator[ProductPlan]:
        dot = self._dot
        if lookup := picker(dot):
            for right in dot.right_axes:
                yield ProductPlan(dot.left, dot.right, lookup.axes[0], right, False, picker=lookup)
        lefts, rights = (filterfalse(is_part, axes) for axes in (dot.left_axes, dot.right_axes))
        for left, right, resident in pairings(lefts, rights, (False, True)):
            yield ProductPlan(dot.right, dot.left, right, left, resident)
            yield ProductPlan(dot.left, dot.right, left, right, resident)

    def _tiled(self, plan: ProductPlan) -> ProductPlan:
        rows, columns = (self._costs.estimate(axis.size) for axis in (plan.rows, plan.columns))
        plan = replace(plan, form=self._form(plan))
        is_thin = plan.form is Form.FEW_ROWS
        block = self._block(rows, columns)
        if plan.form is Form.ALONG_DEPTH:
            width = 2 if plan.columns.size == 2 or self._lanes < 16 else 4
            block = self._lanes // width, width
        strip, depth = block[1] * self._lanes, self._depth
        keeps_panel = not is_thin and depth * min(strip, columns) <= 4 * self._cache
        widest = min(max(self._cache // 2 // depth, strip), 256)
        if not keeps_panel or not plan.reads_scalars_in_place(self._dot):
            # Each tile copies its own part of a factor, so wide tiles copy less.
            widest = min(max(4 * self._cache // depth, strip), 512) if keeps_panel else 256
        if plan.picker:  # each edge of a tile cuts a run in two, and both halves read the matrix
            widest = max(widest, min(2 * self._cache // depth, 512))
        tallest, deepest = 96, max(self._cache // 2 // widest, 64)
        if is_thin:
            widest, deepest = 1024, THIN_DEPTH
        elif not keeps_panel or without(plan.panel.axes, (*self._kernel.rows, *self._dot.over)):
            tallest = 384 if not plan.is_resident else 96  # the panel may be made for each tile
        if plan.is_resident:
            room = max(self._cache // 4 // self._per_row(), 1)
            if plan.columns in self._kernel.rows:
                widest = min(widest, max(room, strip))
                room //= widest
            tallest = min(tallest, max(room, block[0]))
        step = 48 if tallest >= 48 else block[0]  # whole blocks, and whole vectors if turned round
        tiled = replace(
            plan,
            block=block,
            tile_rows=self._share(plan, plan.rows, tallest, step),
            tile_columns=self._share(plan, plan.columns, widest, strip),
            keeps_panel=keeps_panel,
        )
        is_whole = len(self._dot.over) > 1 or plan.picker or plan.form is Form.ALONG_DEPTH
        if is_whole or depth <= deepest * 3 // 2:
            return tiled
        return replace(tiled, tile_depth=-(-depth // -(-depth // deepest) // 16) * 16)

    def _form(self, plan: ProductPlan) -> Form:
        dot, sizes = self._dot, self._sizes
        rows, columns = (self._costs.estimate(axis.size) for axis in (plan.rows, plan.columns))
        if (
            dot.dtype == torch.float32
            and lies_along(plan.scalars, dot, dot.over[0])
            and not plan.picker
            and self._lanes * 2 <= self._depth <= self._cache // 2
            and self._depth * rows > self._cache // 4
            and sizes.at_most(plan.columns.size, self._lanes // 2)
        ):
            return Form.ALONG_DEPTH
        if (
            self._unit_axes(plan.panel) == {plan.columns}
            and not (plan.is_resident or plan.picker)
            and self._depth * columns > self._cache // 4
            and sizes.at_most(plan.rows.size, THIN)
        ):
            return Form.FEW_ROWS
        is_even = len(dot.over) == 1 and exact_quotient(dot.over[0].length, 2) is not None
        is_paired = self._machine.multiplies_pairs and dot.left.dtype == torch.bfloat16
        return Form.PAIRED if is_paired and is_even else Form.PLAIN

    def _block(self, rows: int, columns: int) -> tuple[int, int]:
        vectors = -(-columns // self._lanes)
        if self._machine.registers < 32:
            return (6, 2) if vectors > 1 else (12, 1)
        if vectors == 3 or (vectors > 3 and rows == 8):
            return 8, 3
        return (6, 4) if vectors > 3 else (12, vectors)

    def _share(self, plan: ProductPlan, axis: Axis, most: int, step: int) -> int | None:
        """Equal tiles, in multiples of `step`, and one for each thread if nothing else is cut."""
        is_row, size = axis in self._kernel.rows, self._costs.estimate(axis.size)
        if plan.is_resident and not is_row:
            return None
        most = max(most // step, 1) * step
        if not is_static(axis.size):
            return most
        count = -(-size // most)
        if self._kernel.rows == (axis,) or (is_row and axis is plan.columns and most > 256):
            count = -(-count // self._machine.threads) * self._machine.threads
        return min(-(-size // (count * step)) * step, size)

    def _per_row(self) -> int:
        return self._costs.volume(without(self._dot.axes, self._kernel.rows))

    def _is_feasible(self, plan: ProductPlan) -> bool:
        if plan.is_resident:
            shared = [plan.tile(axis) or 1 for axis in self._dot.axes if axis in self._kernel.rows]
            columns = without(self._dot.axes, self._kernel.rows)
            most = 4 * self._cache // math.prod(shared)
            return self._sizes.at_most(math.prod(axis.size for axis in columns), most)
        orders = {nest.over for nest in self._readers if nest.topk and len(nest.over) > 1}
        ranked = {nest.over for nest in self._readers if nest.topk}
        is_cut = any(
            axis in (plan.rows, plan.columns) or axis not in self._dot.axes
            for over in orders
            for axis in over[:-1]
        )
        return self._can_stream and not is_cut and (not orders or len(ranked) == 1)

    def _cost(self, plan: ProductPlan) -> float:
        costs, dot = self._costs, self._dot
        columns = costs.estimate(plan.columns.size)
        vectors = costs.volume(dot.axes) / columns * -(-columns // self._lanes)
        rows = plan.tile_rows or costs.estimate(plan.rows.size)
        slowdown = 1 + (rows % plan.block[0] % 4 + 2) / rows + (0.3 if plan.block[1] == 1 else 0)
        cycles = vectors * self._depth * slowdown / (4 if plan.form is Form.PAIRED else 2)
        if plan.form is Form.ALONG_DEPTH:
            cycles = costs.volume(dot.axes) * (0.6 * self._depth / self._lanes + 1)
        rows_only = without(dot.axes, plan.panel.axes)
        is_whole = all(
            (plan.tile(axis) or axis.size) == axis.size or plan.is_resident
            for axis in without(plan.panel.axes, (*self._kernel.rows, *dot.over))
        )
        if not plan.keeps_panel:
            packings = self._tiles(plan, rows_only)
        else:
            packings = 1 if is_whole else self._tiles(plan, set(rows_only) & set(self._kernel.rows))
        cycles += packings * self._copying(plan.panel, plan.columns)
        if plan.is_resident and self._depth * self._per_row() > self._cache:
            cycles += 4 * self._tiles(plan, rows_only) * costs.volume(plan.panel.axes) / self._lanes
        readings = self._tiles(plan, without(dot.axes, plan.scalars.axes))
        if plan.reads_scalars_in_place(dot):
            cycles += readings * costs.volume(plan.scalars.axes) / self._lanes
        else:
            cycles += readings * self._copying(plan.scalars, None)
        return cycles + sum(self._reading(plan, nest, vectors) for nest in self._readers)

    def _tiles(self, plan: ProductPlan, axes: Axes | set[Axis]) -> int:
        counts = ((self._costs.estimate(axis.size), plan.tile(axis)) for axis in axes)
        return math.prod(-(-size // (tile or size)) for size, tile in counts)

    def _unit_axes(self, operand: Value) -> set[Axis | None]:
        """Along which its full-sized tensors lie. None stands for one that must be gathered."""
        places = (self._places.get(value) for value in needed([operand], self._places))
        indices = (p.index for p in places if p and len(p.index.axes) == len(operand.axes))
        return {next((a for a, s in index.strides.items() if s == 1), None) for index in indices}

    def _copying(self, operand: Value, along: Axis | None) -> float:
        units = self._unit_axes(operand)
        turning = TRANSPOSITION if along and units - {along} else 0
        gathering = self._lanes if None in units else 0
        return self._costs.volume(operand.axes) / self._lanes * (COPY + turning + gathering)

    def _reading(self, plan: ProductPlan, nest: Nest, vectors: float) -> float:
        """What it costs a nest that the sums come with the panel's columns side by side."""
        units = set().union(*(self._unit_axes(store.value) for store in nest.stores))
        units |= {a for store in nest.stores for a, s in store.index.strides.items() if s == 1}
        cycles = vectors * TRANSPOSITION if units - {plan.sums_layout(self._dot)[-1]} else 0.0
        if nest.over and not {plan.rows, plan.columns} & set(nest.over):
            cycles += 3 * vectors  # each sum goes to an accumulator in memory
        if nest.topk and nest.topk.k != 1:
            costs = self._costs
            length, k = costs.volume(nest.over), costs.estimate(nest.topk.k)
            options = [costs.per_row(Method.POOL, length, k)]
            if plan.is_resident:
                turning = 0 if plan.columns in nest.over else TRANSPOSITION * length / self._lanes
                options.append(costs.per_row(Method.ROW, length, k) + turning)
            cycles += costs.volume(nest.kept) * min(options)
        return cycles
