"""Kernels as files that run without accel and check themselves against PyTorch."""

import inspect
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jinja2
import torch

from accel_backend.debug import comparison
from accel_backend.debug.reference import Reference
from accel_backend.plan import Launch
from lowering.ir import Buffer, InRange, Kernel, Load, Map, Stage, Value, walk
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
    has_saved_inputs: bool = False,
) -> str:
    """The launch's module and its check, which finds the reference's other launches in `files`."""
    names = {buffer: f"in{number}" for number, buffer in enumerate(reference.inputs)}
    inputs, calls = list(names.values()), []
    for each in reference.launches:
        kernel = each.program.kernel
        arguments = [*(names[b] for b in kernel.inputs), *map(sizes.hint, kernel.symbols)]
        for buffer in kernel.outputs:
            names[buffer] = f"out{len(names) - len(inputs)}"
        results = [names[buffer] for buffer in kernel.outputs]
        calls.append((None if each is launch else files[each], arguments, results))
    kernels = [each.program.kernel for each in reference.launches]
    return TEMPLATES.get_template("script.py.jinja").render(
        name=launch.program.name,
        module=launch.runtime.standalone(launch.program).strip(),
        comparison=inspect.getsource(comparison).partition("import torch\n")[2].strip(),
        reference=reference.source(sizes),
        inputs=inputs,
        calls=calls,
        results=[names[buffer] for buffer in reference.outputs],
        saved_inputs=SAVED_INPUTS if has_saved_inputs else None,
        examples=[_example(buffer, kernels, sizes, launch.device) for buffer in reference.inputs],
    )


def write_reproducer(
    launch: Launch, reference: Reference, sizes: Sizes, inputs: Sequence[torch.Tensor] | None = None
) -> Path:
    """The launch's script, in a new private folder. Without `inputs` it makes up its own."""
    folder = Path(tempfile.mkdtemp(prefix="accel-reproducer-"))
    files = file_names(reference.launches)
    for each, name in files.items():
        source = script(each, reference, sizes, files, has_saved_inputs=inputs is not None)
        (folder / name).write_text(source, encoding="utf-8")
    if inputs is not None:
        torch.save([tensor.detach() for tensor in inputs], folder / SAVED_INPUTS)
    return folder / files[launch]


def _example(buffer: Buffer, kernels: Sequence[Kernel], sizes: Sizes, device: torch.device) -> str:
    """Random values that are fit for what the kernels do with them: index, or take a root."""
    shape, strides = ([*map(sizes.hint, part)] for part in (buffer.shape, buffer.strides))
    count = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))
    values = [value for kernel in kernels for value in kernel.values]
    kind = f"dtype={buffer.dtype}, device={str(device)!r}"
    if buffer.dtype.is_floating_point:
        roots = (v for v in values if isinstance(v, Map) and v.op in ("sqrt", "rsqrt", "log"))
        memory = f"torch.{'rand' if _feeds(buffer, roots) else 'randn'}({count}, {kind})"
    else:
        checks = (v for v in values if isinstance(v, InRange) and _feeds(buffer, [v]))
        bound = min(
            [2 if buffer.dtype == torch.bool else 100, *(sizes.hint(v.size) for v in checks)]
        )
        memory = f"torch.randint({bound}, [{count}], {kind})"
    return f"{memory}.as_strided({shape}, {strides})"


def _feeds(buffer: Buffer, users: Iterable[Value]) -> bool:
    reached = walk(users, stop=lambda value: isinstance(value, Stage))
    return any(isinstance(value, Load) and value.buffer is buffer for value in reached)
