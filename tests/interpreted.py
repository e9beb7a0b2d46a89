"""Stand-in targets that run in an interpreter: the passes and the loops without any printer."""

from accel_backend.errors import IndexOutOfRange
from accel_backend.runtime import Runtime
from lowering.ir import Gather, without
from lowering.ir.interpreter import interpret
from lowering.ir.printer import format_kernel
from lowering.loops import build_loops
from lowering.loops.interpreter import interpret_loops
from lowering.passes.folds import lower_folds
from lowering.schedule import Grid, MatrixUnit, Placement, Schedule, Tiling, Vector
from lowering.schedule.legality import FusionLimits
from lowering.schedule.split import can_split, split
from lowering.sizes import Sizes
from lowering.targets.base import Target


def tiled(kernel, sizes=None, placement=None):
    """A schedule that cuts in two, unevenly if it can, a row axis and all that a loop may visit."""
    sizes, placement = sizes or Sizes(), placement or Placement(kernel)
    held = [axis for stage in placement.resident for axis in stage.axes]
    held += [axis for value in kernel.values if isinstance(value, Gather) for axis in value.over]
    rows = [axis for axis in kernel.rows if axis.is_part or axis is kernel.rows[-1]]

    def piece(axis):
        return 1 if axis.is_part else sizes.value(axis.size) // 2 + 1

    # Ranked axes must be met in order, so all but the last of them go one position at a time.
    outer = {axis for stage in kernel.stages if hasattr(stage, "rank") for axis in stage.over[:-1]}
    looped = without(kernel.axes, (*kernel.rows, *held))
    if not outer <= set(looped):
        looped = ()
    constraints = [Grid(axis, piece(axis)) for axis in rows]
    constraints += [Tiling(axis, 1 if axis in outer else piece(axis)) for axis in looped]
    units = {
        dot: MatrixUnit(
            *((Vector(side[0], 1),) for side in (dot.left_axes, dot.right_axes, dot.over))
        )
        for dot in kernel.dots
    }
    return Schedule(kernel, tuple(constraints), placement, units)


class InterpretedTarget(Target):
    """With one part, each kernel runs whole. With more it is split, tiled, and run as loops."""

    name = "ir"
    limits = FusionLimits(on_chip=1024, enough_rows=4, small_work=1 << 15, chains_products=True)

    def __init__(self, parts=1):
        self.parts = parts

    def check(self, value):
        pass

    def schedule(self, kernel, sizes):
        axis = next((axis for axis in kernel.axes if can_split(kernel, axis)), None)
        kernels = split(kernel, axis, self.parts, sizes) if axis else [kernel]
        if self.parts > 1:
            return [
                tiled(lower_folds(each, lambda _: True, tests_tiles=True), sizes)
                for each in kernels
            ]
        return [Schedule(each, (), Placement(each)) for each in map(lower_folds, kernels)]

    def emit(self, schedule, name):
        return format_kernel(schedule.kernel)

    def run(self, schedule, inputs, symbols):
        if self.parts > 1:
            return interpret_loops(build_loops(schedule), inputs, symbols)
        return interpret(schedule.kernel, inputs, symbols)


class InterpretedRuntime(Runtime):
    def __init__(self, parts=1):
        self.target = InterpretedTarget(parts)

    def load(self, programs):
        return [_launcher(self.target, program.schedule) for program in programs]


def _launcher(target, schedule):
    kernel = schedule.kernel

    def launch(*args):
        inputs, sizes = args[: len(kernel.inputs)], args[len(kernel.inputs) :]
        try:
            return target.run(schedule, inputs, dict(zip(kernel.symbols, sizes, strict=True)))
        except IndexError as error:
            raise IndexOutOfRange(*error.args) from None

    return launch
