"""Holds source to the part of Python that NKI's front end parses.

The simulator runs ordinary Python, so it cannot notice a kernel that strays. Whatever AWS neither
documents as accepted nor uses in its own kernels is refused.
"""

import ast
import builtins
from collections.abc import Iterator
from typing import NamedTuple

_FLOAT32_MAX = 3.4028235e38
_BUILTINS = {"divmod", "float", "int", "len", "max", "min", "range"}
_MATH_FUNCTIONS = {"ceil"}
_INT_METHODS = {"as_integer_ratio", "bit_count", "bit_length", "conjugate", "to_bytes"}
_LOOPS = {"fori_loop", "while_loop"}

_REFUSED: dict[type[ast.AST], str] = {
    ast.ListComp: "a comprehension",
    ast.SetComp: "a comprehension",
    ast.DictComp: "a comprehension",
    ast.GeneratorExp: "a generator",
    ast.Yield: "a generator",
    ast.YieldFrom: "a generator",
    ast.Lambda: "lambda",
    ast.Try: "try",
    ast.Raise: "raise",
    ast.With: "with",
    ast.Match: "match",
    ast.Delete: "del",
    ast.Global: "global",
    ast.Nonlocal: "nonlocal",
    ast.NamedExpr: "an assignment expression",
    ast.Set: "a set",
    ast.Starred: "unpacking with *",
    ast.AsyncFunctionDef: "async",
    ast.ClassDef: "a class inside a function",
    ast.Import: "an import inside a function",
    ast.ImportFrom: "an import inside a function",
}


class Violation(NamedTuple):
    line: int
    construct: str


class SubsetError(ValueError):
    """Source uses Python that NKI does not accept."""


def check_subset(source: str, filename: str = "<kernel>") -> None:
    """Raise `SubsetError`, naming every line of `source` that NKI would refuse."""
    lines = source.splitlines()
    problems = [
        f"{filename}:{line}: NKI does not accept {construct}\n    {lines[line - 1].strip()}"
        for line, construct in violations(source)
    ]
    if problems:
        raise SubsetError("\n".join(problems))


def violations(source: str) -> list[Violation]:
    """What is outside the subset, in the functions and constants of a module."""
    module = ast.parse(source)
    foreign_builtins = set(vars(builtins)) - _BUILTINS - set(_defined_names(module))
    found: set[Violation] = set()
    for statement in module.body:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            if "neuronxcc" in ast.unparse(statement):
                found.add(Violation(statement.lineno, "the legacy neuronxcc dialect"))
            continue
        if _is_type_alias(statement):
            continue
        for root in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            found.update(_misused_nested_functions(root))
            for node in _walk_without_annotations(root):
                found.update(
                    Violation(getattr(node, "lineno", root.lineno), construct)
                    for construct in _refused_constructs(node, foreign_builtins)
                )
    return sorted(found)


def _is_type_alias(statement: ast.stmt) -> bool:
    """Only annotations name it, and AWS's kernels have those of `typing`."""
    match statement:
        case ast.Assign(value=ast.Subscript(value=ast.Name(id="tuple" | "list"))):
            return True
    return False


def _refused_constructs(node: ast.AST, foreign_builtins: set[str]) -> Iterator[str]:
    if type(node) in _REFUSED:
        yield _REFUSED[type(node)]
    match node:
        case ast.FunctionDef(args=parameters, decorator_list=decorators):
            if parameters.kwonlyargs:
                yield "keyword-only parameters"
            if parameters.vararg or parameters.kwarg:
                yield "*args or **kwargs"
            if any(ast.unparse(decorator) != "nki.jit" for decorator in decorators):
                yield "a decorator other than a bare @nki.jit"
        case ast.Compare(ops=ops) if any(isinstance(op, (ast.Is, ast.IsNot)) for op in ops):
            yield "`is` or `is not`"
        case ast.For(target=ast.Tuple() | ast.List()):
            yield "unpacking in a for target"
        case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
            yield "else on a loop"
        case ast.keyword(arg=None):
            yield "unpacking with **"
        case ast.Dict(keys=keys) if not all(map(_may_be_str, keys)):
            yield "a dict whose keys are not str"
        case ast.Call(func=ast.Name(id="float"), args=[text]) if "nan" in ast.unparse(text).lower():
            yield "a NaN constant, which it may read as 0"
        case ast.Name(id=name) if name in foreign_builtins:
            yield f"the builtin {name}"
        case ast.Attribute(attr=name) if name in _INT_METHODS:
            yield f"the int method {name}"
        case ast.Attribute(value=ast.Name(id="math"), attr=name) if name not in _MATH_FUNCTIONS:
            yield f"math.{name}"
        case ast.Constant(value=int(value)) if not -(2**31) <= value < 2**31:
            yield f"{value}, which does not fit a 32-bit int"
        case ast.Constant(value=float(value)) if abs(value) > _FLOAT32_MAX:
            yield f"{value}, which does not fit a 32-bit float"
        case ast.Constant(value=bytes() | complex()):
            yield "bytes or complex numbers"


def _misused_nested_functions(root: ast.AST) -> Iterator[Violation]:
    """A nested function may be the body of a rolled loop, and nothing else."""
    nodes = list(ast.walk(root))
    nested = {node.name for node in nodes[1:] if isinstance(node, ast.FunctionDef)}
    loop_arguments = {
        argument
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _LOOPS
        for argument in (*node.args, *(keyword.value for keyword in node.keywords))
    }
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in nested and node not in loop_arguments:
            yield Violation(node.lineno, "a nested function other than as a loop's body")


def _walk_without_annotations(node: ast.AST) -> Iterator[ast.AST]:
    match node:  # the literal 2147483648 fits only with its sign
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
            yield ast.copy_location(ast.Constant(-value), node)
            return
    yield node
    annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from _walk_without_annotations(child)


def _defined_names(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        match node:
            case (
                ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.FunctionDef(name=name)
            ):
                yield name


def _may_be_str(key: ast.expr | None) -> bool:
    if isinstance(key, ast.Constant):
        return isinstance(key.value, str)
    return key is not None and not isinstance(key, ast.Tuple)
