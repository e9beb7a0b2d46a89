"""A stand-in target that runs kernels in the IR interpreter: the passes without any emitter."""

from accel_backend.errors import IndexOutOfRange
from accel_backend.runtime import Runtime
from lowering.ir.interpreter import interpret
from lowering.ir.printer import format_kernel
from lowering.schedule.legality import FusionLimits
from lowering.schedule.split import can_split, split
from lowering.schedule import Schedule
from lowering.targets.base import Target


class InterpretedTarget(Target):
    name = "ir"
    limits = FusionLimits(on_chip=1024, enough_rows=4, small_work=1 << 15)

    def __init__(self, parts=1):
        self.parts = parts

    def check(self, value):
        pass

    def schedule(self, kernel, sizes):
        axis = next((axis for axis in kernel.axes if can_split(kernel, axis)), None)
        kernels = split(kernel, axis, self.parts, sizes) if axis else [kernel]
        return [Schedule(each, ()) for each in kernels]

    def emit(self, schedule, name):
        return format_kernel(schedule.kernel)


class InterpretedRuntime(Runtime):
    def __init__(self, parts=1):
        self.target = InterpretedTarget(parts)

    def load(self, programs):
        return [_launcher(program.kernel) for program in programs]


def _launcher(kernel):
    def launch(*args):
        inputs, sizes = args[: len(kernel.inputs)], args[len(kernel.inputs) :]
        try:
            return interpret(kernel, inputs, dict(zip(kernel.symbols, sizes, strict=True)))
        except IndexError as error:
            raise IndexOutOfRange(*error.args) from None

    return launch
