"""A schedule: the constraints and the placement of one launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lowering.ir import Dot, Kernel, TopK, without
from lowering.schedule.arrangement import Pass, Sweep
from lowering.schedule.constraints import Constraint, Grid, MatrixUnit, Tiling, Whole
from lowering.schedule.placement import Phase, Placement
from lowering.sizes import Sizes


@dataclass(frozen=True, eq=False)
class Schedule:
    """A target may subclass it, to carry settings of its own and to arrange the work on a tile."""

    kernel: Kernel
    constraints: tuple[Constraint, ...]  # for each axis, from the outermost inwards
    placement: Placement  # of the kernel, or of its copy in the target's own instructions
    matrix_units: Mapping[Dot, MatrixUnit] = field(default_factory=dict)

    @property
    def program(self) -> tuple[Constraint, ...]:
        """The constraints around all passes: on rows, and on what else programs share or hold."""
        fixed = {each.axis for each in self.constraints if isinstance(each, Grid | Whole)}
        fixed |= set(self.placement.kernel.rows)
        return tuple(each for each in self.constraints if each.axis in fixed)

    @property
    def kind(self) -> str:
        if self.kernel.is_partial:
            return "split"
        is_looped = any(map(self.tiles_of, self.placement.phases))
        return "streamed" if is_looped else "resident"

    def scratch_bytes(self, sizes: Sizes) -> int:
        """The memory that the launch writes besides its outputs."""
        return 0

    def tiles_of(self, phase: Phase) -> tuple[Constraint, ...]:
        """A topk takes its tiles in the order in which it counts positions."""
        ranked = [axis for each in phase.members if isinstance(each, TopK) for axis in each.over]
        axes = without(self.placement.passed_over(phase), (each.axis for each in self.program))
        tilings = [each for each in self.constraints if isinstance(each, Tiling)]
        order = dict.fromkeys(axis for axis in (*ranked, *axes) if axis in axes)
        return tuple(each for axis in order for each in tilings if each.axis is axis)

    def passes(self) -> list[Pass]:
        return [self.arrange(phase) for phase in self.placement.phases]

    def arrange(self, phase: Phase) -> Pass:
        """For a device whose instructions cover whole tiles."""
        feeds = tuple(map(self.arrange, phase.feeds))
        return Pass(phase, self.tiles_of(phase), (Sweep(phase.members),), feeds)
