"""Digests that are equal in two processes only where what they describe is."""

import dis
import hashlib
from collections.abc import Iterator
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

import lowering
from accel_backend.storage.codec import Unstorable
from accel_backend.torch_compat import operator_definition, operator_path

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, Enum)
_PLAIN_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
# They compute, and read nothing of the outside. Their versions stand for what is in them.
_LIBRARIES = {
    *("torch", "numpy", "accel_backend", "lowering", "builtins", "collections", "contextlib"),
    *("functools", "itertools", "math", "numbers", "operator", "_operator", "typing"),
}
_REACHING_ANYTHING = {"__import__", "eval", "exec", "getattr", "globals", "input", "open", "vars"}


@cache
def own_source() -> str:
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(lowering.__file__).parent):
        for path in sorted(package.rglob("*.*")):
            if path.suffix != ".pyc" and path.is_file():
                digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def fingerprint(*values: Any) -> str:
    """A function counts with all that it can reach. `Unstorable` if that cannot be told."""
    spelled = _Speller().spell(values)
    return hashlib.sha256(spelled.encode(errors="backslashreplace")).hexdigest()


class _Speller:
    def __init__(self) -> None:
        self._entered: list[Any] = []

    def spell(self, value: Any, names: frozenset[str] = frozenset()) -> str:
        """`names` are the attributes that the code which holds the value may take of it."""
        if isinstance(value, _PLAIN + _PLAIN_OF_TORCH) or value is NotImplemented:
            return repr(value)
        if any(value is each for each in self._entered):
            return "again"
        self._entered.append(value)
        parts = [self.spell(part, names) for part in self._parts(value, names)]
        self._entered.pop()
        ordered = sorted(parts) if isinstance(value, set | frozenset) else parts
        return f"{type(value).__name__}({', '.join(ordered)})"

    def _parts(self, value: Any, names: frozenset[str]) -> Any:
        if isinstance(value, tuple | list | set | frozenset):
            return value
        if isinstance(value, dict):
            return value.items()
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if definition := operator_definition(value):
            return definition
        if path := operator_path(value):
            return [path]
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, ModuleType):
            if _is_library(value.__name__):
                return [value.__name__]
            return [(name, vars(value)[name]) for name in sorted(names & vars(value).keys())]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type | BuiltinFunctionType):
            if _is_library(value.__module__ or ""):
                return value.__module__, value.__qualname__
        elif type(value).__module__.startswith("lowering.") and hasattr(value, "__dict__"):
            return vars(value).items()
        raise Unstorable(f"a {type(value).__name__} may differ between processes")

    def _function(self, function: FunctionType) -> list[Any]:
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError as error:
            raise Unstorable("a function's variable has no value yet") from error
        if _is_library(function.__globals__.get("__name__", "")):  # it may wrap one of the user's
            wrapped = (each for each in cells if isinstance(each, FunctionType | partial))
            return [function.__code__.co_name, function.__module__, *wrapped]
        instructions = list(_instructions(function.__code__))
        imported = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
        if not all(map(_is_library, imported)):
            raise Unstorable("a function imports a module")
        names = frozenset(each.argval for each in instructions if each.opcode in dis.hasname)
        loaded = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
        if loaded & _REACHING_ANYTHING:
            raise Unstorable("a function may read anything")
        reached = [function.__globals__.get(name) for name in sorted(loaded)]
        held = (cells, reached, function.__defaults__, function.__kwdefaults__, vars(function))
        return [function.__code__, self.spell(held, names)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
