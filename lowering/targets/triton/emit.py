"""Prints a schedule as a Python module: the kernel, the helpers that it calls, and `launch`."""

import ast
import re
from collections.abc import Iterable
from functools import cache
from importlib import resources

from lowering.ir import InRange
from lowering.loops import LoopKernel
from lowering.sizes import Size, as_python
from lowering.targets.base import provenance
from lowering.targets.triton.printer import Printer
from lowering.targets.triton.schedule import TritonSchedule
from lowering.templates import environment


def emit(schedule: TritonSchedule, loops: LoopKernel, name: str, device: str) -> str:
    kernel, printer = schedule.kernel, Printer(schedule)
    programs = printer.locate_program(loops)
    printer.visit(loops.body)
    body = "\n".join(printer.code.lines)
    template = environment(__package__).get_template("module.py.jinja")
    return template.render(
        name=name,
        provenance=provenance(kernel),
        schedule=schedule,
        kernel=kernel,
        helpers=_helpers(body),
        body=body,
        scratch=list(schedule.scratch.values()),
        programs=as_python(programs),
        device=device,
        uses_libdevice="libdevice." in body,
        checks_indices=any(isinstance(value, InRange) for value in kernel.values),
        as_tuple=_as_tuple,
    )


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
