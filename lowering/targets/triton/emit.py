"""Prints a schedule as a Python module: the kernel, the helpers that it calls, and `launch`."""

import ast
import math
import re
from collections.abc import Iterable
from functools import cache
from importlib import resources

from lowering.ir import InRange, without
from lowering.schedules import phases
from lowering.sizes import Size, as_python, ceil_div, is_static
from lowering.targets.base import provenance
from lowering.targets.triton.passes import write_pass
from lowering.targets.triton.schedule import TritonSchedule
from lowering.targets.triton.templates import ENVIRONMENT
from lowering.targets.triton.values import Values
from lowering.targets.triton.writer import Writer

GROUP = 8  # rows of a product's tiles that run together, and so share their operands in L2


def emit(schedule: TritonSchedule, name: str, device: str) -> str:
    kernel, writer = schedule.kernel, Writer(schedule)
    values = Values(writer)
    programs = _locate_program(writer)
    for phase in phases(kernel):
        write_pass(phase, values)
    body = "\n".join(writer.lines)
    helpers = _helpers(body)
    return ENVIRONMENT.get_template("module.py.jinja").render(
        name=name,
        provenance=provenance(kernel),
        schedule=schedule,
        kernel=kernel,
        helpers=helpers,
        body=body,
        scratch=list(schedule.scratch.values()),
        programs=as_python(programs),
        device=device,
        uses_libdevice="libdevice." in body,
        checks_indices=any(isinstance(value, InRange) for value in kernel.values),
        as_tuple=_as_tuple,
    )


def _locate_program(writer: Writer) -> Size:
    """Writes where the program's blocks start, and returns the number of programs.

    The grid has one dimension, because only the first may pass 65,535.
    """
    schedule, dot = writer.schedule, writer.schedule.kernel.dot
    levels = {axis: writer.indexing.levels(axis)[0] for axis in schedule.grid_axes}
    counts = {a: ceil_div(a.size, schedule.blocks[a]) for a in levels if levels[a].counter != 0}
    tiled = [axis for axis in writer.dims(counts) if dot and axis in dot.axes]
    order = (*without(counts, tiled), *tiled)
    if order:
        cast = ".to(tl.int64)" if schedule.wide_offsets else ""
        writer.write(f"program = tl.program_id(0){cast}")
    numbers = {}
    for i, axis in enumerate(order):
        inner = math.prod(counts[each] for each in order[i + 1 :])
        numbers[axis] = "program" + (f" // {_operand(inner)}" if inner != 1 else "")
        numbers[axis] += f" % {_operand(counts[axis])}" if i else ""
    if len(tiled) == 2 and not all(is_static(counts[a]) and counts[a] <= GROUP for a in tiled):
        arguments = [*map(numbers.get, tiled), *(as_python(counts[a]) for a in tiled), GROUP]
        writer.write(f"down, across = tl.swizzle2d({', '.join(map(str, arguments))})")
        numbers |= zip(tiled, ("down", "across"), strict=True)
    for axis, number in numbers.items():
        size = schedule.blocks[axis]
        writer.write(f"{levels[axis].counter} = {number}" + (f" * {size}" if size > 1 else ""))
    return math.prod(counts.values())


def _operand(size: Size) -> str:
    return as_python(size) if is_static(size) else f"({as_python(size)})"


def _as_tuple(items: Iterable[Size | str]) -> str:
    texts = [item if isinstance(item, str) else as_python(item) for item in items]
    return f"({', '.join(texts)}{',' if len(texts) == 1 else ''})"


def _helpers(body: str) -> list[str]:
    """The functions of the library that the body needs, directly or through each other."""
    library, pending = _library(), [body]
    used: set[str] = set()
    while pending:
        code = re.sub(r'""".*?"""|#[^\n]*', "", pending.pop(), flags=re.DOTALL)
        for word in set(re.findall(r"(?<![.\w])\w+", code)) & library.keys() - used:
            used.add(word)
            pending.append(library[word])
    return [source for name, source in library.items() if name in used]


@cache
def _library() -> dict[str, str]:
    """It is read as text, so that planning needs no Triton."""
    functions = {}
    files = resources.files(__package__).joinpath("library").iterdir()
    for file in sorted((f for f in files if f.name.endswith(".py")), key=lambda f: f.name):
        source = file.read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef):
                functions[node.name] = f"@triton.jit\n{ast.get_source_segment(source, node)}"
    return functions
