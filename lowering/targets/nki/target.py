"""The NKI target, and the source files that it makes from its templates."""

from typing import Any

from lowering.ir import Kernel, Value
from lowering.loops import build_loops
from lowering.passes.bit_products import with_bit_products
from lowering.printing.library import definitions
from lowering.schedule import Schedule
from lowering.sizes import Sizes
from lowering.targets.base import Program, Target, provenance
from lowering.targets.nki import library
from lowering.targets.nki.boundary import parameters
from lowering.targets.nki.elementwise import VALID
from lowering.targets.nki.instruction_selection import check_value
from lowering.targets.nki.instructions import Instruction
from lowering.targets.nki.layout import TileLayout
from lowering.targets.nki.planning import LIMITS, plan
from lowering.targets.nki.printer import Printer
from lowering.targets.nki.routines import RoutineSchedule
from lowering.targets.nki.schedule import NkiSchedule
from lowering.templates import environment


class NkiTarget(Target):
    name = "nki"
    limits = LIMITS
    static_shapes = True
    compensates_scans = True
    elements_per_packed_mark = 256  # setting a bit takes a fetch as well as a write
    grouped_products = True

    def __init__(self, tf32: bool = False) -> None:
        self._tf32 = tf32  # whether the operands of float32 products may be rounded to it

    def check(self, value: Value) -> None:
        check_value(value)

    def adapt(self, kernel: Kernel, sizes: Sizes) -> Kernel:
        return with_bit_products(kernel, sizes)

    def schedule(self, kernel: Kernel, sizes: Sizes) -> list[Schedule]:
        return list(plan(kernel, sizes))

    def emit(self, schedule: Schedule, name: str) -> str:
        assert isinstance(schedule, NkiSchedule)
        is_routine = isinstance(schedule, RoutineSchedule)
        body = self._body(schedule)
        calls = [*body, *["write_flags"] * _is_checked(schedule)]
        return _render(
            "kernel",
            schedule,
            name=name,
            provenance=provenance(schedule.kernel),
            routines=definitions(library.__name__, "\n".join(calls)),
            is_shared_out=is_routine or bool(schedule.layout.row_loops),
            valid=VALID,
            axes=_describe_axes(schedule.layout),
            body=body,
        )

    def _body(self, schedule: NkiSchedule) -> list[str]:
        if isinstance(schedule, RoutineSchedule):
            return schedule.body()
        return Printer(schedule, build_loops(schedule), self._tf32).lines()


def launchable(program: Program, device: str, cores: int) -> str:
    """A module that also defines `launch`. For the device "cpu", that runs on the simulator."""
    assert isinstance(program.schedule, NkiSchedule)
    head, _, kernel = program.source.partition("\nimport nki\n")
    imports = "import ml_dtypes\nimport torch" if device == "cpu" else "import os\n\nimport torch"
    return _render(
        "module",
        program.schedule,
        name=program.name,
        kernel=f"{head}\n{imports}\n\nimport nki\n{kernel}",
        device=device,
        cores=cores,
    )


def _describe_axes(layout: TileLayout) -> list[str]:
    places = {axis: ", contracted" for dot in layout.kernel.dots for axis in dot.over}
    if layout.partition:
        places[layout.partition] = ", across the partitions"
    return [
        f"{axis.name}: {axis.size}"
        + (f" in tiles of {layout.tiles[axis]}" if layout.looped([axis]) else "")
        + places.get(axis, "")
        for axis in layout.kernel.axes
    ]


def _is_checked(schedule: NkiSchedule) -> bool:
    values = schedule.layout.kernel.values
    return any(isinstance(value, Instruction) and value.op == "check" for value in values)


def _render(template: str, schedule: NkiSchedule, **fields: Any) -> str:
    inputs, outputs = parameters(schedule)
    return (
        environment(__package__)
        .get_template(f"{template}.py.jinja")
        .render(inputs=inputs, outputs=outputs, is_checked=_is_checked(schedule), **fields)
    )
