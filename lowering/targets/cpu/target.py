"""The CPU target: it accepts every value of the IR, and prints a kernel as one C file."""

from pathlib import Path

import jinja2

from lowering.ir import Kernel, TopK, Value, volume
from lowering.ir.dtypes import NAMES
from lowering.schedule import Schedule
from lowering.schedule.legality import FusionLimits
from lowering.sizes import Size, Sizes, ceil_div, product
from lowering.targets.base import Target, provenance
from lowering.targets.cpu.accumulators import Order
from lowering.targets.cpu.code import Code, c_size, element_name
from lowering.targets.cpu.machine import Machine
from lowering.targets.cpu.schedule import (
    WORTH_A_LAUNCH,
    CpuSchedule,
    schedule_kernel,
)
from lowering.targets.cpu.task import Task

HEADERS = Path(__file__).with_name("include")
LARGE_PRODUCT = 128  # along every side

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


class CpuTarget(Target):
    name = "cpu"
    grouped_products = True

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.limits = FusionLimits(
            on_chip=4096, enough_rows=machine.threads, small_work=2 * WORTH_A_LAUNCH
        )

    def check(self, value: Value) -> None:
        pass

    def schedule(self, kernel: Kernel, sizes: Sizes) -> list[Schedule]:
        return list(schedule_kernel(kernel, self.machine, sizes))

    def prefers_library(self, kernel: Kernel, sizes: Sizes) -> bool:
        dot = kernel.dot
        assert dot
        sides = (dot.left_axes, dot.right_axes, dot.over)
        is_large = all(sizes.hint(volume(axes)) >= LARGE_PRODUCT for axes in sides)
        return is_large and dot.left.dtype in self.machine.library_types

    def emit(self, schedule: Schedule, name: str) -> str:
        assert isinstance(schedule, CpuSchedule)
        kernel, code = schedule.kernel, Code(depth=2)
        plan = schedule.product
        tasks = _locate_task(schedule, code)
        task = Task(schedule, code)
        task.write()
        buffers = [
            f"{'const ' * (buffer in kernel.inputs)}{element_name(buffer.dtype)} *restrict {label}"
            for buffer, label in kernel.buffer_names.items()
        ]
        selections = (stage for stage in kernel.stages if isinstance(stage, TopK))
        return _templates.get_template("kernel.c.j2").render(
            name=name,
            provenance=provenance(kernel),
            lanes=schedule.costs.lanes,
            factor=NAMES[kernel.dot.dtype] if kernel.dot else None,
            orders=list(dict.fromkeys(map(Order.of, selections))),
            axes=", ".join(f"{axis.name} < {c_size(axis.size)}" for axis in kernel.axes),
            parameters=[*buffers, *(f"i64 {symbol}" for symbol in kernel.symbols)],
            arguments=[*kernel.buffer_names.values(), *map(str, kernel.symbols)],
            arrays=task.loops.scratch.arrays,
            plan=plan,
            stored=NAMES[plan.stored_type] if plan else None,
            body=code.lines,
            tasks=c_size(tasks),
            work=c_size(sum(schedule.work.values())),
        )


def _locate_task(schedule: CpuSchedule, code: Code) -> Size:
    """Declares where the task starts along each row axis. Returns the number of tasks."""
    task = schedule.task
    levels = [task.indexing.levels(grid.axis)[0] for grid in task.constraints]
    levels = [level for level in levels if level.counter != 0]
    counts = [ceil_div(level.span, level.constraint.size) for level in levels]
    for number, level in enumerate(levels):
        text, inner = "task", product(counts[number + 1 :])
        text += f" / ({c_size(inner)})" if inner != 1 else ""
        text += f" % ({c_size(counts[number])})" if number else ""
        text += f" * {level.constraint.size}" if level.constraint.size != 1 else ""
        code(f"const i64 {level.counter} = {text};")
    return product(counts)
