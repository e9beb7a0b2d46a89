"""The form and the tile sizes of a product whose factors have their roles."""

import math
from dataclasses import dataclass, replace

from lowering.ir import Axis, Dot, Kernel, Load, Value, volume, without
from lowering.schedule.places import memory_places
from lowering.sizes import Sizes, ceil_div, is_static, round_up
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.machine import CACHE_LINE, Machine
from lowering.targets.cpu.product.kinds import BitCount, TableScan
from lowering.targets.cpu.product.packing import Strips, can_pack
from lowering.targets.cpu.product.plan import Form, ProductPlan, lies_along, unit_axes
from lowering.targets.cpu.product.skipping import RowFilter, row_filter
from lowering.targets.cpu.product.terms import special_term
from lowering.targets.cpu.product.thin import thin_product

FEW_ROWS = 32  # with which copying the other factor would be most of the work
NARROW = 16  # rows whose scalars are read where they lie, a step of the depth in each line
SHALLOW = 16  # rows of a panel that passes through, each a stream to follow; as in `panel.h`
DEEPEST_SHALLOW = 1 << 14  # beyond which so many short sums, added in turn, would lose digits
NEAREST = 16 << 10  # bytes of a strip that stay in the first-level cache
WAYS, WAY_BYTES = 8, 4 << 10  # of that cache
MOST_LISTED = 4096  # rows of a filtered tile, whose numbers are on the stack
ROWS, COLUMNS = 96, 256  # of a tile, whose sums then stay near the first-level cache
ROW_STEP = 48  # whole blocks of any height, and whole vectors if the sums are turned round


def register_block(machine: Machine, vectors: int, rows: Axis) -> tuple[int, int]:
    """The rows and the vectors of sums that registers hold, for a panel this many vectors wide."""
    if machine.registers < 32:
        return (6, 2) if vectors > 1 else (12, 1)
    if vectors == 3 or (vectors > 3 and rows.size == 8):
        return 8, 3
    return (6, 4) if vectors > 3 else (12, vectors)


@dataclass(frozen=True)
class Tiler:
    kernel: Kernel
    dot: Dot
    machine: Machine
    costs: Costs
    sizes: Sizes

    @property
    def cache(self) -> int:
        """In elements."""
        return self.machine.cache_bytes // self.dot.dtype.itemsize

    @property
    def depth(self) -> int:
        return self.costs.volume(self.dot.over)

    @property
    def sums_per_row(self) -> int:
        return self.costs.volume(without(self.dot.axes, self.kernel.rows))

    def tiled(self, plan: ProductPlan) -> ProductPlan:
        plan = replace(plan, form=self._form(plan))
        if plan.form is Form.PLAIN:
            plan = replace(plan, special_term=special_term(self.dot, self.machine))
        plan = replace(plan, block=self._block(plan), is_narrow=self._is_narrow(plan))
        narrowest = min(self._strip(plan), self.costs.volume([plan.columns]))
        fits = self.depth * narrowest <= 4 * self.cache
        plan = replace(
            plan,
            keeps_panel=(fits or plan.is_packed_once(self.dot)) and plan.form is not Form.FEW_ROWS,
        )
        rows, columns = self._largest_tile(plan)
        plan = replace(plan, tile_depth=self._tile_depth(plan, columns))
        return self._with_memory_settled(self._shared_out(plan, rows, columns))

    def _shared_out(self, plan: ProductPlan, rows: int, columns: int) -> ProductPlan:
        """With the largest tiles that still give each thread work."""
        while True:
            plan = replace(
                plan,
                tile_rows=self._even(plan, plan.rows, rows, self._row_step(plan, rows)),
                tile_columns=self._even(plan, plan.columns, columns, self._strip(plan)),
            )
            if self.machine.is_filled_by(self.tiles(plan, self.kernel.rows)):
                return plan
            if plan.columns in self.kernel.rows and columns > self._strip(plan):
                columns //= 2
            elif plan.rows in self.kernel.rows and rows > ROW_STEP:
                rows //= 2
            else:
                return plan

    def tiles(self, plan: ProductPlan, axes: tuple[Axis, ...]) -> int:
        counts = ((self.costs.volume([axis]), plan.tile(axis)) for axis in axes)
        return math.prod(ceil_div(size, tile or size) for size, tile in counts)

    def _form(self, plan: ProductPlan) -> Form:
        dot = self.dot
        if type(dot) is not Dot or isinstance(plan.panel, Strips) or can_pack(plan.panel, dot):
            return Form.PLAIN
        is_large = {
            axis: self.depth * self.costs.volume([axis]) > self.cache // 4 and not dot.groups
            for axis in (plan.rows, plan.columns)
        }
        if (
            is_large[plan.rows]
            and thin_product(dot, plan, memory_places(self.kernel), self.costs)
            and self.sizes.at_most(plan.columns.size, self._most_thin_columns(plan))
        ):
            return Form.ALONG_DEPTH
        if (
            is_large[plan.columns]
            and not plan.is_resident
            and unit_axes(plan.panel) == {plan.columns}
            and self.sizes.at_most(plan.rows.size, FEW_ROWS)
            and self.sizes.at_most(volume(dot.over), DEEPEST_SHALLOW)
        ):
            return Form.FEW_ROWS
        return Form.PLAIN

    def _most_thin_columns(self, plan: ProductPlan) -> int:
        if not self.dot.dtype.is_floating_point:
            return self.costs.lanes // 4
        is_in_place = isinstance(plan.scalars, Load) and plan.scalars.dtype == self.dot.dtype
        return self.costs.lanes // 2 if is_in_place else self.costs.lanes

    def _with_memory_settled(self, plan: ProductPlan) -> ProductPlan:
        if plan.form is not Form.PLAIN:
            return self._passing_through(plan) if plan.form is Form.FEW_ROWS else plan
        columns = plan.tile_columns or self.costs.volume([plan.columns])
        has_strips = columns > self._strip(plan)
        is_spilt = has_strips and not self.dot.groups and self.depth * columns > self.cache // 2
        is_far = self.costs.volume(plan.scalars.axes) > self.cache // 2
        plan = replace(plan, row_filter=self._row_filter(plan))
        is_crowded = plan.reads_scalars_in_place(self.dot) and self._crowds(plan.scalars, plan.rows)
        if plan.row_filter or is_crowded:  # each row then takes a register, or a way of the cache
            plan = replace(plan, block=(min(plan.block[0], WAYS), plan.block[1]))
        return replace(
            plan,
            stretch=self._stretch(plan),
            has_strips=has_strips or bool(self.dot.groups),
            fetches_result=self.costs.volume(self.dot.axes) > self.cache,
            fetches_panel=isinstance(plan.panel, Strips) or (is_spilt and not plan.term.entries),
            fetches_scalars=is_far and plan.reads_scalars_in_place(self.dot) and not plan.is_narrow,
        )

    def _passing_through(self, plan: ProductPlan) -> ProductPlan:
        """With few registers, several blocks of rows read each strip."""
        rows, plan = self.costs.volume([plan.rows]), replace(plan, fetches_panel=True)
        if self.machine.registers >= 32 or rows <= plan.block[0] or not plan.tile_depth:
            return plan
        is_shallow = len(self.dot.over) == 1 and plan.tile_depth <= SHALLOW
        return replace(
            plan,
            fetches_sums=rows > FEW_ROWS // 2,
            copies_strips=is_shallow and self._crowds(plan.panel, self.dot.over[0]),
            copies_scalars=self._crowds(plan.scalars, plan.rows),
        )

    def _crowds(self, factor: Value, axis: Axis) -> bool:
        """Whether all its steps along the axis fall in one set of the first-level cache."""
        if not isinstance(factor, Load):
            return False
        stride = self.costs.estimate(factor.index.stride(axis)) * factor.dtype.itemsize
        return stride > 0 and stride % WAY_BYTES == 0

    def _row_filter(self, plan: ProductPlan) -> RowFilter | None:
        rows = plan.tile_rows or plan.rows.size
        if self.dot.groups or not is_static(rows) or not FEW_ROWS < rows <= MOST_LISTED:
            return None
        return row_filter(self.kernel, self.dot, plan.rows, plan.columns)

    def _is_narrow(self, plan: ProductPlan) -> bool:
        is_plain = plan.form is Form.PLAIN and plan.term.step == 1
        if not is_plain or not lies_along(plan.scalars, self.dot, plan.rows):
            return False
        return abs(self.sizes.hint(plan.scalars.indices[0].stride(self.dot.over[0]))) <= NARROW

    def _block(self, plan: ProductPlan) -> tuple[int, int]:
        lanes = self.costs.lanes
        if plan.form is Form.ALONG_DEPTH:
            thin = thin_product(self.dot, plan, memory_places(self.kernel), self.costs)
            assert thin
            return thin.height, thin.width
        vectors = ceil_div(self.costs.volume([plan.columns]), lanes)
        if isinstance(plan.panel, Strips):
            vectors = plan.panel.columns // lanes
        if isinstance(self.dot, TableScan):  # a line of the cache for each entry
            return 6, min(vectors, CACHE_LINE // self.machine.vector_bytes)
        if isinstance(self.dot, BitCount):  # which needs registers to count in
            return (4, 2) if vectors > 1 else (8, 1)
        # With 16 registers this block takes the fewest loads, and leaves none for other terms.
        is_even = vectors == 3 or vectors % 6 == 0 or (vectors >= 64 and not self.dot.groups)
        if self.machine.registers < 32 and is_even and self._is_plain_floats(plan):
            return 4, 3
        return register_block(self.machine, vectors, plan.rows)

    def _is_plain_floats(self, plan: ProductPlan) -> bool:
        is_plain = plan.form is Form.PLAIN and not plan.special_term
        return is_plain and self.dot.dtype.is_floating_point

    def _stretch(self, plan: ProductPlan) -> int | None:
        rows = plan.tile_rows or self.costs.volume([plan.rows])
        if rows <= FEW_ROWS or not self._is_plain_floats(plan):
            return None
        steps = NEAREST // (self._strip(plan) * self.dot.dtype.itemsize)
        if steps >= min(plan.term.stretch, self.depth):
            return None
        return steps if self.sizes.at_most(volume(self.dot.over), DEEPEST_SHALLOW) else None

    def _strip(self, plan: ProductPlan) -> int:
        return plan.block[1] * self.costs.lanes

    def _row_step(self, plan: ProductPlan, rows: int) -> int:
        return ROW_STEP if rows >= ROW_STEP else plan.block[0]

    def _largest_tile(self, plan: ProductPlan) -> tuple[int, int]:
        if plan.form is Form.FEW_ROWS:  # memory is fastest in long runs, so the sums fill the cache
            return ROWS, min(self.cache // 4 // self.costs.volume([plan.rows]), 16 * COLUMNS)
        if not plan.keeps_panel:
            columns = COLUMNS
        elif self.dot.groups or not plan.reads_scalars_in_place(self.dot):
            # Each tile has scalars of its own to fetch, so wide tiles fetch less.
            columns = min(4 * self.cache // self.depth, 2 * COLUMNS)
        else:
            columns = min(self.cache // 2 // self.depth, COLUMNS)
        columns = max(columns, self._strip(plan))
        if not plan.is_resident:
            # Likewise for a panel that is made again for each tile.
            moves = without(plan.panel.axes, (*self.kernel.rows, *self.dot.over))
            return 4 * ROWS if moves or not plan.keeps_panel else ROWS, columns
        room = max(self.cache // 4 // self.sums_per_row, 1)
        if plan.columns in self.kernel.rows:
            columns = min(columns, max(room, self._strip(plan)))
            room //= columns
        return min(ROWS, max(room, plan.block[0])), columns

    def _tile_depth(self, plan: ProductPlan, columns: int) -> int | None:
        most = SHALLOW if plan.form is Form.FEW_ROWS else max(self.cache // 2 // columns, 64)
        is_one_stream = plan.is_packed_once(self.dot) and self.costs.volume([plan.rows]) <= ROW_STEP
        if is_one_stream:
            return None
        if self.dot.groups or plan.form is Form.ALONG_DEPTH or 2 * self.depth <= 3 * most:
            return None
        even = round_up(ceil_div(self.depth, ceil_div(self.depth, most)), SHALLOW)
        return ceil_div(even, self.costs.volume(self.dot.over[1:]))

    def _even(self, plan: ProductPlan, axis: Axis, most: int, step: int) -> int | None:
        if plan.is_resident and axis not in self.kernel.rows:
            return None
        return self.costs.even_tile(axis, max(most // step, 1) * step, step)
