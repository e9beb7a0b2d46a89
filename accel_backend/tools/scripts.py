"""Kernels as files that run without accel and check themselves against PyTorch."""

import inspect
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from accel_backend.planning.graph import Operation
from accel_backend.planning.plan import Launch, Plan, Variable, evaluate
from accel_backend.planning.references import Reference, References
from accel_backend.tools import comparison
from lowering.ir import Load, Map, Stage, walk
from lowering.templates import environment

SAVED_INPUTS = "inputs.pt"


def write_scripts(
    folder: Path, plans: Sequence[Plan], ranges: Mapping[Operation, range]
) -> dict[Launch, str]:
    """Returns the name of each launch's file."""
    files = _file_names([launch for plan in plans for launch in plan.launches])
    for plan in plans:
        references = References(plan)
        for each in plan.launches:
            source = _script(each, references.covering(each), plan.domain.planned_at, files, ranges)
            (folder / files[each]).write_text(source, encoding="utf-8")
    return files


def write_reproducer(
    launch: Launch,
    reference: Reference,
    sizes: Sequence[int],
    inputs: Sequence[torch.Tensor] | None = None,
) -> Path:
    """The launch's script, in a new private folder. Without `inputs` it makes up its own."""
    folder = Path(tempfile.mkdtemp(prefix="accel-reproducer-"))
    files = _file_names(reference.launches)
    for each, name in files.items():
        source = _script(each, reference, sizes, files, {}, has_saved_inputs=inputs is not None)
        (folder / name).write_text(source, encoding="utf-8")
    if inputs is not None:
        torch.save([tensor.detach() for tensor in inputs], folder / SAVED_INPUTS)
    return folder / files[launch]


def _file_names(launches: Sequence[Launch]) -> dict[Launch, str]:
    digits = len(str(len(launches)))
    return {each: f"{n:0{digits}}_{each.name}.py" for n, each in enumerate(launches, 1)}


def _script(
    launch: Launch,
    reference: Reference,
    sizes: Sequence[int],
    files: Mapping[Launch, str],
    ranges: Mapping[Operation, range],
    has_saved_inputs: bool = False,
) -> str:
    """The launch's module and its check, which finds the reference's other launches in `files`.

    Made-up integers lie in the `ranges` of their operations, and are otherwise 0 or 1.
    """
    graph, symbols = reference.plan.graph, reference.plan.domain.bind(sizes)
    names = {variable.name: f"in{number}" for number, variable in enumerate(reference.inputs)}
    inputs, calls = list(names.values()), []
    for each in reference.launches:
        arguments = [*(names[x.name] for x in each.inputs), *map(symbols.get, each.symbols)]
        for variable in each.outputs:
            names.setdefault(variable.name, f"out{len(names) - len(inputs)}")
        results = [names[variable.name] for variable in each.outputs]
        calls.append((None if each is launch else files[each], arguments, results))
    positive = {variable for each in reference.launches for variable in _under_a_root(each)}
    examples = [
        _example(x, ranges.get(graph[str(x.holds)], range(2)), positive, symbols, launch.device)
        for x in reference.inputs
    ]
    template = environment(__package__).get_template("script.py.jinja")
    return template.render(
        name=launch.name,
        module=launch.runtime.standalone(launch.program).strip(),
        comparison=inspect.getsource(comparison).partition("import torch\n")[2].strip(),
        reference=reference.source(sizes),
        allows_tf32=comparison.allows_tf32(),
        inputs=inputs,
        calls=calls,
        results=[names[variable.name] for variable in reference.outputs],
        saved_inputs=SAVED_INPUTS if has_saved_inputs else None,
        examples=examples,
    )


def _example(
    x: Variable,
    span: range,
    positive: set[Variable],
    symbols: Mapping[str, int],
    device: torch.device,
) -> str:
    shape, strides = ([evaluate(n, symbols) for n in part] for part in (x.shape, x.strides))
    count = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))
    if x.dtype.is_floating_point:
        values = f"rand({count}" if x in positive else f"randn({count}"
    else:
        stop = min(span.stop, torch.iinfo(torch.int64).max)
        values = f"randint({min(span.start, stop - 1)}, {stop}, [{count}]"
    kind = f"dtype={x.dtype}, device={str(device)!r}"
    return f"torch.{values}, {kind}).as_strided({shape}, {strides})"


def _under_a_root(launch: Launch) -> list[Variable]:
    """Negative values in these would make the results NaN, and the check empty."""
    kernel = launch.program.kernel
    roots = (v for v in kernel.values if isinstance(v, Map) and v.op in ("sqrt", "rsqrt", "log"))
    reached = walk(roots, stop=lambda value: isinstance(value, Stage))
    loaded = {value.buffer for value in reached if isinstance(value, Load)}
    return [x for x, buffer in zip(launch.inputs, kernel.inputs, strict=True) if buffer in loaded]
