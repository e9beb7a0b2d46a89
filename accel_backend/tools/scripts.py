"""Kernels as files that run without accel and check themselves against PyTorch."""

import inspect
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jinja2
import torch
from torch.fx import Node

from accel_backend.planning.plan import Launch
from accel_backend.tools import comparison
from accel_backend.tools.reference import Reference
from lowering.ir import Buffer, Load, Map, Stage, walk
from lowering.sizes import Sizes

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=jinja2.select_autoescape(["html.jinja"]),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
SAVED_INPUTS = "inputs.pt"


def file_names(launches: Sequence[Launch]) -> dict[Launch, str]:
    digits = len(str(len(launches)))
    return {each: f"{n:0{digits}}_{each.program.name}.py" for n, each in enumerate(launches, 1)}


def script(
    launch: Launch,
    reference: Reference,
    sizes: Sizes,
    files: Mapping[Launch, str],
    ranges: Mapping[Node, range],
    has_saved_inputs: bool = False,
) -> str:
    """The launch's module and its check, which finds the reference's other launches in `files`.

    Made-up integers lie in the `ranges` of their nodes, and are otherwise 0 or 1.
    """
    names = {buffer: f"in{number}" for number, buffer in enumerate(reference.inputs)}
    inputs, calls = list(names.values()), []
    for each in reference.launches:
        kernel = each.program.kernel
        arguments = [*(names[b] for b in kernel.inputs), *map(sizes.hint, kernel.symbols)]
        for buffer in kernel.outputs:
            names[buffer] = f"out{len(names) - len(inputs)}"
        results = [names[buffer] for buffer in kernel.outputs]
        calls.append((None if each is launch else files[each], arguments, results))
    positive = _under_a_root(reference.launches)
    examples = [
        _example(buffer, ranges.get(node, range(2)), positive, sizes, launch.device)
        for buffer, node in zip(reference.inputs, reference.input_nodes, strict=True)
    ]
    return TEMPLATES.get_template("script.py.jinja").render(
        name=launch.program.name,
        module=launch.runtime.standalone(launch.program).strip(),
        comparison=inspect.getsource(comparison).partition("import torch\n")[2].strip(),
        reference=reference.source(sizes),
        allows_tf32=comparison.allows_tf32(),
        inputs=inputs,
        calls=calls,
        results=[names[buffer] for buffer in reference.outputs],
        saved_inputs=SAVED_INPUTS if has_saved_inputs else None,
        examples=examples,
    )


def write_reproducer(
    launch: Launch, reference: Reference, sizes: Sizes, inputs: Sequence[torch.Tensor] | None = None
) -> Path:
    """The launch's script, in a new private folder. Without `inputs` it makes up its own."""
    folder = Path(tempfile.mkdtemp(prefix="accel-reproducer-"))
    files = file_names(reference.launches)
    for each, name in files.items():
        source = script(each, reference, sizes, files, {}, has_saved_inputs=inputs is not None)
        (folder / name).write_text(source, encoding="utf-8")
    if inputs is not None:
        torch.save([tensor.detach() for tensor in inputs], folder / SAVED_INPUTS)
    return folder / files[launch]


def _example(
    buffer: Buffer, span: range, positive: set[Buffer], sizes: Sizes, device: torch.device
) -> str:
    shape, strides = ([*map(sizes.hint, part)] for part in (buffer.shape, buffer.strides))
    count = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))
    if buffer.dtype.is_floating_point:
        values = f"rand({count}" if buffer in positive else f"randn({count}"
    else:
        stop = min(span.stop, torch.iinfo(torch.int64).max)
        values = f"randint({min(span.start, stop - 1)}, {stop}, [{count}]"
    kind = f"dtype={buffer.dtype}, device={str(device)!r}"
    return f"torch.{values}, {kind}).as_strided({shape}, {strides})"


def _under_a_root(launches: Iterable[Launch]) -> set[Buffer]:
    """Negative values in these would make the results NaN, and the check empty."""
    values = (value for launch in launches for value in launch.program.kernel.values)
    roots = (v for v in values if isinstance(v, Map) and v.op in ("sqrt", "rsqrt", "log"))
    reached = walk(roots, stop=lambda value: isinstance(value, Stage))
    return {value.buffer for value in reached if isinstance(value, Load)}
