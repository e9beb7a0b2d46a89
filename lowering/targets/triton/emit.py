"""Prints a schedule as a Python module: the kernel, the helpers that it calls, and `launch`."""

from collections.abc import Iterable

from lowering.ir import InRange
from lowering.loops import LoopKernel
from lowering.printing.library import definitions
from lowering.sizes import Size, as_python
from lowering.targets.base import provenance
from lowering.targets.triton import library
from lowering.targets.triton.expressions import as_number
from lowering.targets.triton.printer import Printer
from lowering.targets.triton.schedule import TritonSchedule
from lowering.templates import environment


def emit(schedule: TritonSchedule, loops: LoopKernel, name: str, device: str) -> str:
    kernel, printer = schedule.kernel, Printer(schedule)
    programs = printer.locate_program(loops)
    printer.visit(loops.body)
    body = "\n".join(printer.code.lines)
    helpers = definitions(library.__name__, body)
    template = environment(__package__).get_template("module.py.jinja")
    return template.render(
        name=name,
        provenance=provenance(kernel),
        schedule=schedule,
        kernel=kernel,
        by_value=[kernel.buffer_names[each] for each in kernel.inputs if each.is_on_host],
        helpers=helpers,
        body=body,
        scratch=list(schedule.scratch.values()),
        programs=as_python(programs),
        device=device,
        uses_libdevice="libdevice." in body + helpers,
        checks_indices=any(isinstance(value, InRange) for value in kernel.values),
        outputs=[kernel.buffer_names[buffer] for buffer in kernel.outputs],
        as_number=as_number,
        as_tuple=_as_tuple,
    )


def _as_tuple(items: Iterable[Size | str]) -> str:
    texts = [item if isinstance(item, str) else as_python(item) for item in items]
    return f"({', '.join(texts)}{',' if len(texts) == 1 else ''})"
