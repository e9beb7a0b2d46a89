"""The Python that allocates the results of a kernel, or of a run of them, and makes the call."""

from collections.abc import Iterable, Mapping, Sequence

from accel_backend.planning.plan import Expression
from accel_backend.runtime.runs import Run
from lowering.sizes import Size, as_python
from lowering.targets.base import Program
from lowering.templates import environment


def _sizes(sizes: Iterable[Size]) -> str:
    return f"({''.join(f'{as_python(size)}, ' for size in sizes).rstrip()})"


def _text(text: str) -> str:
    """A Python string with the same lines."""
    escaped = text.replace("\\", "\\\\").replace('"""', r"\"\"\"")
    return f'"""\\\n{escaped}"""'


_templates = environment(__package__)
_templates.filters |= {"sizes": _sizes, "text": _text}


def launcher_source(program: Program) -> str:
    return _templates.get_template("launch.py.j2").render(program=program)


def run_source(run: Run, symbols: list[str], buffers: list[Expression]) -> str:
    return _templates.get_template("run.py.j2").render(run=run, symbols=symbols, buffers=buffers)


def standalone_source(program: Program, headers: Mapping[str, str], flags: Sequence[str]) -> str:
    template = _templates.get_template("standalone.py.j2")
    return template.render(program=program, headers=headers, flags=list(flags))
