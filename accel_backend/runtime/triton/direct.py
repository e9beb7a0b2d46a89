"""Rewrites a kernel's `launch` to skip the dispatch of both torch and Triton.

The source keeps to their public interfaces, since users read it and run it on its own.
"""

import ast
from collections.abc import Iterator, Sequence

from accel_backend.runtime.triton.blueprint import ALIGNMENT, Blueprint
from lowering.printing.parsing import parse


def direct_launch(blueprint: Blueprint) -> str:
    """The source of a `launch` that gets the names which `launcher.py` gives it."""
    source = blueprint.source
    (function,) = parse(source[source.rindex("\ndef launch(") :]).body
    assert isinstance(function, ast.FunctionDef)
    parameters = ast.unparse(function.args)
    lines = [
        f"def launch({parameters}):",
        "if current_device() != DEVICE:",
        f"    return from_another_device({parameters})",
        *(line for statement in function.body for line in _rewritten(statement, blueprint)),
    ]
    return "\n    ".join(lines)


def _rewritten(statement: ast.stmt, blueprint: Blueprint) -> Iterator[str]:
    text = ast.unparse
    match statement:
        case ast.Assign([ast.Name("device")]):
            pass
        case ast.Assign([name], ast.Call(ast.Attribute(_, "empty_strided"), layout, [dtype, _])):
            yield f"{text(name)} = empty({', '.join(map(text, [*layout, dtype.value]))})"
        case ast.Assign([name], ast.Call(ast.Attribute(_, "empty"), [count], [dtype, _])):
            yield f"{text(name)} = empty(({text(count)},), (1,), {text(dtype.value)})"
        case ast.Expr(ast.Call(ast.Subscript(ast.Name(blueprint.name)), arguments)):
            yield from _launching([*map(text, arguments)], blueprint)
        case _:
            yield text(statement)


def _launching(arguments: Sequence[str], blueprint: Blueprint) -> Iterator[str]:
    count = len(blueprint.buffers)
    buffers, sizes = arguments[:count], arguments[count:]
    addresses = {i: f"{x}_address" for i, x in enumerate(buffers) if i not in blueprint.by_value}
    given = [addresses.get(i, name) for i, name in enumerate(arguments)]
    yield from (f"{address} = {buffers[i]}.data_ptr()" for i, address in addresses.items())
    yield "unaligned = ()"
    yield f"if ({' | '.join(addresses.values())}) % {ALIGNMENT}:"
    pairs = "".join(f"({i}, {address}), " for i, address in addresses.items())
    yield f"    unaligned = tuple(i for i, address in ({pairs}) if address % {ALIGNMENT})"
    yield f"run = build_for(({''.join(f'{size}, ' for size in sizes)}), unaligned)"
    yield "try:"
    yield f"    run(programs, {', '.join(given)})"
    yield "except RuntimeError as error:"  # the driver refuses it, as for too many programs
    yield "    raise failure(error) from error"
