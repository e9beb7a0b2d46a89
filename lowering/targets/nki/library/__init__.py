"""Routines written in NKI, which generated kernels carry as source.

The modules here import `nki`, so the compiler reads their text and never imports them.
"""

import ast
from functools import cache
from pathlib import Path


def path_of(module: str) -> Path:
    return Path(__file__).with_name(f"{module}.py")


@cache
def definitions(module: str, *functions: str) -> str:
    """The source of some functions of a module and of all that they use, without the imports."""
    source = path_of(module).read_text(encoding="utf-8")
    statements: dict[str, ast.stmt] = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                statements[name] = statement

    needed, pending = set(), list(functions)
    while pending:
        name = pending.pop()
        needed.add(name)
        used = {node.id for node in ast.walk(statements[name]) if isinstance(node, ast.Name)}
        pending += used & statements.keys() - needed

    lines = source.splitlines(keepends=True)
    return "".join(
        ("\n\n" if isinstance(statement, ast.FunctionDef) else "")
        + "".join(lines[statement.lineno - 1 : statement.end_lineno])
        for name, statement in statements.items()
        if name in needed
    ).lstrip()
