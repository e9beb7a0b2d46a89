"""The form and the tile sizes of a product whose factors have their roles."""

import math
from dataclasses import dataclass, replace

import torch

from lowering.ir import Axis, Dot, Kernel, volume, without
from lowering.sizes import Sizes, ceil_div, exact_quotient, round_up
from lowering.targets.cpu.costs import Costs
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.product.plan import Form, ProductPlan, lies_along, unit_axes

FEW_ROWS = 16  # with which copying the other factor would be most of the work
SHALLOW = 16  # rows of a panel that passes through, each a stream for the processor to follow
DEEPEST_SHALLOW = 1 << 14  # beyond which so many short sums, added in turn, would lose digits
ROWS, COLUMNS = 96, 256  # of a tile, whose sums then stay near the first-level cache
ROW_STEP = 48  # whole blocks of any height, and whole vectors if the sums are turned round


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
        plan = replace(plan, block=self._block(plan), is_narrow=self._is_narrow(plan))
        narrowest = min(self._strip(plan), self.costs.volume([plan.columns]))
        fits = self.depth * narrowest <= 4 * self.cache
        plan = replace(plan, keeps_panel=fits and plan.form is not Form.FEW_ROWS)
        rows, columns = self._largest_tile(plan)
        plan = replace(plan, tile_depth=self._tile_depth(plan, columns))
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
        dot, lanes = self.dot, self.costs.lanes
        is_large = {
            axis: self.depth * self.costs.volume([axis]) > self.cache // 4 and not dot.groups
            for axis in (plan.rows, plan.columns)
        }
        if (
            is_large[plan.rows]
            and dot.dtype == torch.float32
            and lies_along(plan.scalars, dot, dot.over[0])
            and 2 * lanes <= self.depth <= self.cache // 2
            and self.sizes.at_most(plan.columns.size, lanes // 2)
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
        is_even = len(dot.over) == 1 and exact_quotient(dot.over[0].length, 2) is not None
        is_paired = self.machine.multiplies_pairs and dot.left.dtype == torch.bfloat16
        return Form.PAIRED if is_paired and is_even else Form.PLAIN

    def _is_narrow(self, plan: ProductPlan) -> bool:
        if plan.form is not Form.PLAIN or not lies_along(plan.scalars, self.dot, plan.rows):
            return False
        return abs(self.sizes.hint(plan.scalars.indices[0].stride(self.dot.over[0]))) <= FEW_ROWS

    def _block(self, plan: ProductPlan) -> tuple[int, int]:
        lanes = self.costs.lanes
        if plan.form is Form.ALONG_DEPTH:
            width = 2 if plan.columns.size == 2 or lanes < 16 else 4
            return lanes // width, width
        vectors = ceil_div(self.costs.volume([plan.columns]), lanes)
        if self.machine.registers < 32:
            return (6, 2) if vectors > 1 else (12, 1)
        if vectors == 3 or (vectors > 3 and plan.rows.size == 8):
            return 8, 3
        return (6, 4) if vectors > 3 else (12, vectors)

    def _strip(self, plan: ProductPlan) -> int:
        return plan.block[1] * self.costs.lanes

    def _row_step(self, plan: ProductPlan, rows: int) -> int:
        return ROW_STEP if rows >= ROW_STEP else plan.block[0]

    def _largest_tile(self, plan: ProductPlan) -> tuple[int, int]:
        if plan.form is Form.FEW_ROWS:
            return ROWS, 4 * COLUMNS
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
        can_resume = len(self.dot.over) == 1 and not self.dot.groups
        if not can_resume or plan.form is Form.ALONG_DEPTH or 2 * self.depth <= 3 * most:
            return None
        return round_up(ceil_div(self.depth, ceil_div(self.depth, most)), SHALLOW)

    def _even(self, plan: ProductPlan, axis: Axis, most: int, step: int) -> int | None:
        if plan.is_resident and axis not in self.kernel.rows:
            return None
        return self.costs.even_tile(axis, max(most // step, 1) * step, step)
