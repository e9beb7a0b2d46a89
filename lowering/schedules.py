"""How a kernel's work is laid out, stated apart from what it computes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar

from lowering.ir import Axes, Axis, Dot, Kernel, Stage, Store, ordered, stages_used, without
from lowering.ir.index import is_part
from lowering.sizes import Size, Sizes


@dataclass(frozen=True)
class Constraint:
    """Cuts an axis, or the piece of it that earlier constraints left, into pieces of `size`."""

    axis: Axis
    size: Size
    label: ClassVar[str]  # names the counter that says where the current piece starts


class Grid(Constraint):
    """Each piece goes to a program of its own."""

    label = "grid"


class Tiling(Constraint):
    """A loop visits the pieces in turn."""

    label = "tile"


class Vector(Constraint):
    """One instruction covers a piece: vector lanes, a block, or partitions."""

    label = "step"


@dataclass(frozen=True)
class MatrixUnit:
    """What one step of a `Dot` covers: `[rows, depth] x [depth, columns]`."""

    rows: Vector  # an axis of the left operand alone
    columns: Vector  # an axis of the right operand alone
    depth: Vector


@dataclass(frozen=True, eq=False)
class Schedule:
    """One launch. A target may subclass it to carry settings of its own to its emitter."""

    kernel: Kernel
    constraints: tuple[Constraint, ...]  # for each axis, from the outermost inwards
    matrix_unit: MatrixUnit | None = None

    def scratch_bytes(self, sizes: Sizes) -> int:
        """The memory that the launch writes besides its outputs."""
        return 0

    @property
    def kind(self) -> str:
        if any(map(is_part, self.kernel.rows)):
            return "split"
        columns = without(self.kernel.axes, self.kernel.rows)
        depth = self.kernel.dot.over if self.kernel.dot else ()
        looped = (c.axis for c in self.constraints if isinstance(c, Tiling))
        return "streamed" if set(looped) & set(without(columns, depth)) else "resident"


@dataclass(frozen=True, eq=False)
class Phase:
    """Stages and stores that can share one pass, because none needs another's result."""

    axes: Axes  # all that the pass runs over, rows included
    members: tuple[Stage | Store, ...]


def phases(kernel: Kernel) -> list[Phase]:
    """The passes of one program, in order. A `Dot` is in none: it feeds tiles to its users."""
    depth: dict[Stage | Store, int] = {}
    grouped: dict[tuple[int, Axes], list[Stage | Store]] = defaultdict(list)
    for member in kernel.values:
        if isinstance(member, Stage | Store) and not isinstance(member, Dot):
            needed = (s for s in stages_used(member.operands) if not isinstance(s, Dot))
            depth[member] = 1 + max((depth[stage] for stage in needed), default=0)
            axes = ordered(axis for operand in member.operands for axis in operand.axes)
            grouped[depth[member], axes].append(member)
    in_order = sorted(grouped.items(), key=lambda item: item[0][0])
    return [Phase(axes, tuple(members)) for (_, axes), members in in_order]
