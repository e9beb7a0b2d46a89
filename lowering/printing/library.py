"""A target's routines in Python, of which each kernel carries those that it calls as source."""

import ast
from functools import cache
from importlib import resources

from lowering.printing.parsing import parse


def definitions(package: str, code: str) -> str:
    """What the code names of a package's functions and constants, and all that those use.

    The package is read as text, so planning needs nothing that it imports.
    """
    library, pending = _read(package), _names(parse(code))
    needed: set[str] = set()
    while found := pending & library.keys() - needed:
        needed |= found
        pending = set().union(*(library[name][1] for name in found))
    sources = [source for name, (source, _) in library.items() if name in needed]
    # Constants go first, since a function's annotations may name those of a later file.
    return "".join(sorted(sources, key=lambda source: source.startswith("\n"))).lstrip()


@cache
def _read(package: str) -> dict[str, tuple[str, set[str]]]:
    """The source of each definition, and the names in it."""
    library = {}
    files = (file for file in resources.files(package).iterdir() if file.name.endswith(".py"))
    for file in sorted(files, key=lambda file: file.name):
        lines = file.read_text(encoding="utf-8").splitlines(keepends=True)
        for node in parse("".join(lines)).body:
            match node:
                case ast.FunctionDef(name=name, decorator_list=decorators):
                    first, gap = (decorators[0] if decorators else node).lineno, "\n\n"
                case ast.Assign(targets=[ast.Name(id=name)]):
                    first, gap = node.lineno, ""
                case _:
                    continue
            library[name] = gap + "".join(lines[first - 1 : node.end_lineno]), _names(node)
    return library


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
