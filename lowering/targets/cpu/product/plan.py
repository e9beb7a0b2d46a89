"""How one product is laid out."""

import enum
from dataclasses import dataclass

from lowering.ir import Axes, Axis, Dot, Load, Stage, Store, Value, walk, without
from lowering.ir.dtypes import arithmetic_type
from lowering.schedule import MatrixUnit, Tiling, Vector
from lowering.schedule.bundles import Bundle, ending_with
from lowering.targets.cpu.product.kinds import stepped_axes
from lowering.targets.cpu.product.packing import Strips, can_pack
from lowering.targets.cpu.product.skipping import RowFilter
from lowering.targets.cpu.product.terms import Term, plain_term


class Form(enum.Enum):
    PLAIN = enum.auto()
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
    tile_depth: int | None = None  # along the first axis of the depth
    stretch: int | None = None  # steps of a strip that the first-level cache keeps for all rows
    keeps_panel: bool = True  # whole in depth, for the next tile
    form: Form = Form.PLAIN
    is_narrow: bool = False  # the scalars lie along few rows, so the depth takes short steps too
    special_term: Term | None = None
    row_filter: RowFilter | None = None
    has_strips: bool = False  # or else the panel lies in rows
    fetches_panel: bool = False  # early, since it is larger than the cache
    fetches_scalars: bool = False
    fetches_result: bool = False
    fetches_sums: bool = False
    copies_strips: bool = False  # of a panel that is read where it lies
    copies_scalars: bool = False  # although they could be read where they lie

    @property
    def term(self) -> Term:
        return self.special_term or plain_term(arithmetic_type(self.scalars.dtype))

    def sums_layout(self, dot: Dot) -> Axes:
        last = (self.rows, self.columns)
        return ending_with(dot.axes, *(last[::-1] if self.form is Form.ALONG_DEPTH else last))

    def reads_scalars_in_place(self, dot: Dot) -> bool:
        is_near = self.is_narrow or lies_along(self.scalars, dot, dot.over[0])
        return is_near and not self.copies_scalars and self.scalars.dtype == self.term.stored

    def is_packed_once(self, dot: Dot) -> bool:
        """By an earlier launch, which it is or can be if it is frozen."""
        return isinstance(self.panel, Strips) or (
            self.form is Form.PLAIN and can_pack(self.panel, dot)
        )

    def matrix_unit(self, dot: Dot, lanes: int) -> MatrixUnit:
        """What the registers hold of the sums, and one step of the depth."""
        width, depth = (1, lanes) if self.form is Form.ALONG_DEPTH else (lanes, self.term.step)
        return MatrixUnit(
            rows=(Vector(self.rows, self.block[0]),),
            columns=(Vector(self.columns, self.block[1] * width),),
            depth=(Vector(stepped_axes(dot)[-1], depth),),
        )

    def tile(self, axis: Axis) -> int | None:
        return {self.rows: self.tile_rows, self.columns: self.tile_columns}.get(axis, 1)


def stream_order(plan: ProductPlan, axes: Axes, readers: list[Bundle]) -> list[Tiling]:
    """The panel's axes go outermost, except that a topk must see each of its rows in order."""
    ranked = next((bundle.over for bundle in readers if bundle.topk), ())
    ordered = [*sorted(without(axes, ranked), key=lambda a: a not in plan.panel.axes), *ranked]
    return [Tiling(axis, size) for axis in ordered if axis in axes and (size := plan.tile(axis))]


def lies_along(operand: Value, dot: Dot, axis: Axis) -> bool:
    """Whether the product can use the user's tensor as it is, stepping along `axis`."""
    if not isinstance(operand, Load) or len(stepped_axes(dot)) != 1 or operand.index.lookups:
        return False
    return operand.index.stride(axis) == 1


def unit_axes(root: Value) -> set[Axis | None]:
    """Along which the full-sized tensors of a value lie. None stands for one that is gathered."""
    values = walk([root], stop=lambda value: isinstance(value, Stage))
    indices = (v.index for v in values if isinstance(v, Load | Store) and v.axes == root.axes)
    return {next((a for a, s in index.strides.items() if s == 1), None) for index in indices}
