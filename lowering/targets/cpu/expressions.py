"""Prints the values of one loop nest as vector expressions."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from lowering.ir import (
    OPS,
    Axis,
    Broadcast,
    Cast,
    Const,
    Gather,
    Index,
    InRange,
    Iota,
    Map,
    Stage,
    Value,
    walk,
)
from lowering.ir.dtypes import HALVES, NAMES, SMALL_INTEGERS
from lowering.schedule import Vector
from lowering.sizes import Size, normal
from lowering.targets.cpu.code import Code, c_size, element_name, lane_type, literal
from lowering.targets.cpu.places import Place, Tile

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "neg": "-",
    "and": "&", "or": "|", "xor": "^", "not": "~",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip


def plain(value: Value) -> Value:
    """A vector that lacks the lanes' axis is the same in every lane, so broadcasts are free."""
    return value.value if isinstance(value, Broadcast) else value


def needed(roots: Iterable[Value], places: Mapping[Value, Place]) -> list[Value]:
    """What a nest computes or reads to get the roots, each after its operands."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        for each in walk([value], stop=lambda v: v in found or v in places or isinstance(v, Stage)):
            if each in places and each not in found:
                for lookup in places[each].index.lookups:
                    visit(lookup)
            found[each] = None

    for root in roots:
        visit(root)
    return [value for value in found if not isinstance(value, Broadcast)]


def unrounded(value: Value, place: Place) -> Value:
    """What to store for the value: a store rounds by itself."""
    value = plain(value)
    is_rounding = isinstance(value, Cast) and value.dtype == place.dtype and place.dtype in HALVES
    return value.operands[0] if is_rounding and value.operands[0].dtype == torch.float32 else value


def gathered(gather: Gather, source: Place) -> Place:
    """The place of a gather from `source`, in which its axes lie in row-major order."""
    rest = {axis: s for axis, s in source.index.strides.items() if axis not in gather.over}
    step = source.index.stride(gather.over[-1]) if gather.over else 0
    return replace(
        source, index=Index(rest, source.index.constant) + gather.index * step, padded=None
    )


class Expressions:
    """Names each value once all of its axes have a loop, which hoists it out of the others."""

    def __init__(
        self,
        code: Code,
        tile: Tile,
        lane: Axis | None,
        places: Mapping[Value, Place],
        held_as: Callable[[Value], torch.dtype],
        roots: Iterable[Value],
    ) -> None:
        self.code = code
        self.tile = tile  # one vector's worth
        self.lane = lane
        self._places = places
        self.held_as = held_as
        self._pending = needed(roots, places)
        self._names: dict[Value, str] = {}

    @property
    def count(self) -> str:
        """How many lanes are in use."""
        if self.lane is None:
            return "1"
        level = self.tile.indexing.levels(self.lane)[-1]
        if level.valid == level.constraint.size:
            return "LANES"
        return c_size(level.valid) if level.counter == 0 else "n"

    def declare(self, unbound: Iterable[Axis]) -> None:
        unbound = set(unbound)
        ready = [value for value in self._pending if unbound.isdisjoint(value.axes)]
        self._pending = [value for value in self._pending if not unbound.isdisjoint(value.axes)]
        for value in ready:
            text = self._compute(value)
            if isinstance(value, Const) or text.isidentifier():
                self._names[value] = text
            else:
                self._names[value] = self.code.name("v")
                kind = "bool" if value.dtype == torch.bool else NAMES[self.held_as(value)]
                self.code(f"const v{kind} {self._names[value]} = {text};")

    @contextlib.contextmanager
    def stepping(self, axis: Axis) -> Iterator[tuple["Expressions", Size]]:
        """An unrolled loop over a further axis, so that its counter can index registers."""
        inner = copy.copy(self)
        inner.tile = self.tile.within([Vector(axis, 1)])
        level = inner.tile.indexing.levels(axis)[-1]
        with self.code.loop(level, unrolled=True):
            yield inner, level.counter

    def get(self, value: Value, dtype: torch.dtype | None = None) -> str:
        """The value as a vector of `dtype`, by default of the type that its own dtype takes."""
        value, dtype = plain(value), dtype or lane_type(value.dtype)
        if isinstance(value, Const) and value.dtype != torch.bool:
            return f"splat_{NAMES[dtype]}({literal(value.number, dtype)})"
        return _converted(self._names[value], self.held_as(value), dtype)

    def read_along_lanes(self) -> dict[Value, Place]:
        places = ((value, self._places.get(value)) for value in self._names)
        return {value: p for value, p in places if p and self._stride(p.index) == 1}

    def start(self, index: Index) -> str:
        """An index without lookups, at the first lane."""
        return c_size(self.tile.indexing.access(index).offset)

    def iota(self, index: Index, dtype: torch.dtype) -> str:
        name = NAMES[dtype]
        start, stride = f"splat_{name}({self.start(index)})", self._stride(index)
        if stride == 0:
            return start
        numbers = _converted("LANE_NUMBERS", torch.int32, dtype)
        return f"{start} + {numbers}" + ("" if stride == 1 else f" * ({name})({c_size(stride)})")

    def read(self, place: Place) -> str:
        name, address = element_name(place.dtype), self.address(place)
        stride = self._stride(place.index)
        if offsets := self._offsets(place):
            return f"gather({name}, {address}, {offsets}, {self.count})"
        if stride == 0:
            return f"repeat_{name}({address})"
        if stride == 1:
            return f"load_{name}({address}, {self._count_in(place)})"
        return f"load_strided_{name}({address}, {c_size(stride)}, {self.count})"

    def write(self, place: Place, vector: str) -> None:
        name, address = element_name(place.dtype), self.address(place)
        stride = self._stride(place.index)
        if stride in (0, 1):
            count = self._count_in(place) if stride else "1"
            self.code(f"store_{name}({address}, {vector}, {count});")
        else:
            self.code(f"store_strided_{name}({address}, {c_size(stride)}, {vector}, {self.count});")

    def _stride(self, index: Index) -> Size:
        return index.stride(self.lane) if self.lane else 0

    def _count_in(self, place: Place) -> str:
        return "LANES" if place.padded is self.lane else self.count

    def address(self, place: Place) -> str:
        """Lookups that are the same in every lane belong to it."""
        shared = [(v, s) for v, s in place.index.lookups.items() if self.lane not in v.axes]
        terms = (f"(i64){self.get(v, self.held_as(v))}[0]{_times(s)}" for v, s in shared)
        return " + ".join([place.address(self.tile), *terms])

    def _offsets(self, place: Place) -> str:
        lookups = [(v, s) for v, s in place.index.lookups.items() if self.lane in v.axes]
        if [s for _, s in lookups] == [1] and self._stride(place.index) == 0:
            return self.get(lookups[0][0], self.held_as(lookups[0][0]))
        terms = [f"{self.get(v)}{_times(s)}" for v, s in lookups]
        if terms and (stride := self._stride(place.index)) != 0:
            terms.append(f"convert(LANE_NUMBERS, vi64){_times(stride)}")
        return " + ".join(terms)

    def _compute(self, value: Value) -> str:
        if value in self._places:
            place = self._places[value]
            return _converted(self.read(place), lane_type(place.dtype), self.held_as(value))
        match value:
            case Const(number):
                return f"splat_i32({-int(number)})" if value.dtype == torch.bool else ""
            case Iota(index):
                return self.iota(index, self.held_as(value))
            case Cast(operand):
                return self._cast(operand, value)
            case InRange(operand, size):
                held = self.held_as(operand)
                count = self.count if self.lane in value.axes else "1"
                arguments = f"{self.get(operand, held)}, {c_size(size)}, {count}, &strayed"
                return _converted(f"in_range_{NAMES[held]}({arguments})", held, self.held_as(value))
            case Map(op, args):
                return self._map(op, args, value)
        raise AssertionError(f"a {type(value).__name__} has no place")

    def _map(self, op: str, args: tuple[Value, ...], result: Value) -> str:
        held = self.held_as(result)
        if OPS[op].compares:
            held = max(map(self.held_as, args), key=lambda dtype: dtype.itemsize)
        if op == "where":
            branches = ", ".join(self.get(arg, held) for arg in args[1:])
            return f"where_{NAMES[held]}({self.get(args[0])}, {branches})"
        texts = [self.get(arg, held) for arg in args]
        if op not in _OPERATORS:
            return f"{op}_{NAMES[held]}({', '.join(texts)})"
        if OPS[op].compares:
            return _compared(texts[0], _OPERATORS[op], texts[1], held)
        return f" {_OPERATORS[op]} ".join(texts) if args[1:] else _OPERATORS[op] + texts[0]

    def _cast(self, operand: Value, result: Value) -> str:
        source, held = self.held_as(operand), self.held_as(result)
        text = self.get(operand, source)
        if result.dtype == torch.bool:
            return _compared(text, "!=", f"splat_{NAMES[source]}(0)", source)
        if operand.dtype == torch.bool:
            return _converted(f"-{text}", source, held)
        if result.dtype == torch.uint8 and source.is_floating_point:  # eager goes through int64
            text, source = _converted(text, source, torch.int64), torch.int64
        text = _converted(text, source, held)
        is_held_wider = result.dtype in HALVES + SMALL_INTEGERS
        return f"round_to_{NAMES[result.dtype]}({text})" if is_held_wider else text


def _converted(text: str, source: torch.dtype, dtype: torch.dtype) -> str:
    return text if source == dtype else f"convert({text}, v{NAMES[dtype]})"


def _compared(left: str, operator: str, right: str, dtype: torch.dtype) -> str:
    if dtype.itemsize == 8:
        return f"compare_wide({left}, {operator}, {right})"
    return f"{left} {operator} {right}"


def _times(stride: Size) -> str:
    return "" if normal(stride) == 1 else f" * (i64)({c_size(stride)})"
