"""The NKI target, and the source files that it makes from its templates."""

from typing import Any, NamedTuple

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
from lowering.targets.nki.launches import Launch
from lowering.targets.nki.layout import TileLayout
from lowering.targets.nki.planning import LIMITS, plan
from lowering.targets.nki.printer import Printer
from lowering.targets.nki.routines import RoutineSchedule
from lowering.targets.nki.schedule import NkiSchedule
from lowering.templates import environment


class _PrintedStep(NamedTuple):
    arguments: dict[str, str]  # the launch's name for each of its tensors
    handed_on: list[str]
    axes: list[str]
    body: list[str]
    is_shared_out: bool
    is_checked: bool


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
        return [plan(kernel, sizes)]

    def emit(self, schedule: Schedule, name: str) -> str:
        assert isinstance(schedule, Launch)
        steps = [self._step(schedule, step) for step in schedule.steps]
        calls = [line for step in steps for line in step.body]
        calls += ["write_flags"] * any(step.is_checked for step in steps)
        return _render(
            "kernel",
            schedule,
            name=name,
            provenance=provenance(schedule.kernel),
            routines=definitions(library.__name__, "\n".join(calls)),
            valid=VALID,
            between=parameters(schedule, schedule.between),
            steps=steps,
        )

    def _step(self, launch: Launch, step: NkiSchedule) -> _PrintedStep:
        if isinstance(step, RoutineSchedule):
            body = step.body()
        else:
            body = Printer(step, build_loops(step), self._tf32).lines()
        return _PrintedStep(
            {name: launch.names[buffer] for buffer, name in step.kernel.buffer_names.items()},
            [launch.names[buffer] for buffer in launch.handed_on(step)],
            _describe_axes(step.layout),
            body,
            is_shared_out=isinstance(step, RoutineSchedule) or bool(step.layout.row_loops),
            is_checked=_is_checked(step),
        )


def launchable(program: Program, device: str, cores: int) -> str:
    """A module that also defines `launch`. For the device "cpu", that runs on the simulator."""
    assert isinstance(program.schedule, Launch)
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


def _render(template: str, launch: Launch, **fields: Any) -> str:
    return (
        environment(__package__)
        .get_template(f"{template}.py.jinja")
        .render(
            inputs=parameters(launch, launch.kernel.inputs),
            outputs=parameters(launch, launch.kernel.outputs),
            is_checked=any(map(_is_checked, launch.steps)),
            **fields,
        )
    )
