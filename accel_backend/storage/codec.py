"""Graphs and plans as JSON, and the envelope that shows whether stored bytes are whole.

Saved functions hold this JSON, so later releases must go on reading it: give a new field a default,
and rename no field or class without a new `FORMAT`.
"""

import base64
import dataclasses
import hashlib
import importlib
import json
import math
from collections.abc import Callable
from functools import cache, lru_cache, reduce
from typing import Any

import sympy
import torch
from torch.fx import GraphModule

from accel_backend.options import Options
from accel_backend.planning import graph, plan
from accel_backend.planning.fx import from_fx, to_module
from accel_backend.torch_compat import named_operator, operator_path, size_functions, unobserved

_RECORDS = {
    each.__name__: each
    for module in (graph, plan)
    for each in (*vars(module).values(), Options)
    if isinstance(each, type) and dataclasses.is_dataclass(each)
}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_STABLE_MODULES = ("torch", "_operator", "math", "builtins")
_LONG = 24  # characters, from which a text is written once however often it occurs


class Unstorable(Exception):
    """The value means something in this process alone."""


class Unreadable(RuntimeError):
    """Stored bytes are damaged, or need something that this process lacks."""


def dumps(value: Any) -> str:
    writer = _Writer()
    with unobserved():
        written = writer.write(value)
    return json.dumps([writer.table, written], separators=(",", ":"), allow_nan=False)


def loads(text: str | bytes, **unstored: Any) -> Any:
    """`unstored` gives values to the fields that records leave out."""
    table, written = json.loads(text)
    reader = _Reader(unstored)
    with unobserved():
        for entry in table:
            reader.table.append(reader.read(entry))
        return reader.read(written)


def sealed(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode() + b"\n" + content


def unsealed(data: bytes) -> bytes:
    checksum, _, content = data.partition(b"\n")
    if checksum != hashlib.sha256(content).hexdigest().encode():
        raise Unreadable("it is damaged: its checksum does not match")
    return content


class _Writer:
    """A tuple is an array. Whatever else JSON lacks is an object whose one key names its kind."""

    def __init__(self) -> None:
        self.table: list[Any] = []  # of the values that recur
        self._places: dict[Any, int] = {}

    def write(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int) or (kind is str and len(value) < _LONG):
            return value
        if kind is tuple:
            return [*map(self.write, value)]
        if kind in (str, bytes, graph.TensorType, plan.Source) or isinstance(value, sympy.Basic):
            if value not in self._places:
                self.table.append(value if kind is str else self._spelled(value))
                self._places[value] = len(self.table) - 1
            return {"#": self._places[value]}
        return value if kind is float and math.isfinite(value) else self._spelled(value)

    def _spelled(self, value: Any) -> dict[str, Any]:
        kind = type(value)
        if _RECORDS.get(kind.__name__) is kind:
            return {kind.__name__: {f: self.write(getattr(value, f)) for f in _stored(kind)}}
        if kind is list:
            return {"list": self.write(tuple(value))}
        if kind is dict:
            return {"dict": self.write(tuple(value.items()))}
        if kind is slice:
            return {"slice": self.write((value.start, value.stop, value.step))}
        if kind in (float, complex, torch.device):
            return {kind.__name__: str(value)}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind in _ENUMS:
            return {"global": str(value).replace(".", ":")}
        if isinstance(value, sympy.Basic):
            return {"size": sympy.srepr(value)}
        if isinstance(value, GraphModule):
            return {"module": self.write(from_fx(value))}
        if kind is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
            flat = value.detach().cpu().resolve_conj().resolve_neg().flatten().clone()
            content = flat.view(torch.uint8).numpy().tobytes()
            layout = tuple(value.shape), value.stride()
            return {"tensor": self.write((content, value.dtype, *layout, value.device))}
        if path := operator_path(value):
            return {"operator": path}
        module = getattr(value, "__module__", None) or ""
        name = f"{module}:{getattr(value, '__qualname__', '')}"
        if module.partition(".")[0] in _STABLE_MODULES and _global(name) is value:
            return {"global": name}
        raise Unstorable(f"{value!r} cannot be stored")


class _Reader:
    def __init__(self, unstored: dict[str, Any]) -> None:
        self.table: list[Any] = []
        self._unstored = unstored

    def read(self, written: Any) -> Any:
        if type(written) is list:
            return tuple(map(self.read, written))
        if type(written) is not dict:
            return written
        ((kind, content),) = written.items()
        if kind == "#":
            return self.table[content]
        if record := _RECORDS.get(kind):
            given = {f: x for f, x in self._unstored.items() if f in record.__dataclass_fields__}
            return record(**{name: self.read(each) for name, each in content.items()}, **given)
        return _MAKERS[kind](self.read(content))


@cache
def _stored(record: type) -> list[str]:
    return [each.name for each in dataclasses.fields(record) if each.metadata.get("stored", True)]


def _global(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        return reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


@lru_cache(maxsize=1024)
def _size(text: str) -> sympy.Basic:
    return eval(text, vars(sympy) | size_functions())


def _operator(path: str) -> Any:
    try:
        return named_operator(path)
    except AttributeError:
        raise Unreadable(f"it needs the operator {path}: import what defines it first") from None


def _tensor(parts: tuple[Any, ...]) -> torch.Tensor:
    content, dtype, shape, strides, device = parts
    made = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if content:
        values = torch.frombuffer(bytearray(content), dtype=dtype).view(shape)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        made[distinct] = values[distinct]
    return made


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "dict": dict,
    "slice": lambda parts: slice(*parts),
    "float": float,
    "complex": complex,
    "device": torch.device,
    "bytes": base64.b64decode,
    "global": _global,
    "size": _size,
    "module": to_module,
    "tensor": _tensor,
    "operator": _operator,
}
