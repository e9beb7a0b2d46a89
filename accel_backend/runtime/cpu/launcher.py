"""The Python that allocates a kernel's results and calls it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jinja2

from lowering.sizes import Size, as_python
from lowering.targets.base import Program


def _sizes(sizes: Iterable[Size]) -> str:
    return f"({''.join(f'{as_python(size)}, ' for size in sizes).rstrip()})"


def _text(text: str) -> str:
    """A Python string with the same lines."""
    escaped = text.replace("\\", "\\\\").replace('"""', r"\"\"\"")
    return f'"""\\\n{escaped}"""'


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_templates.filters |= {"sizes": _sizes, "text": _text}


def launcher_source(program: Program) -> str:
    return _templates.get_template("launch.py.j2").render(program=program)


def standalone_source(program: Program, headers: Mapping[str, str], flags: Sequence[str]) -> str:
    template = _templates.get_template("standalone.py.j2")
    return template.render(program=program, headers=headers, flags=list(flags))
