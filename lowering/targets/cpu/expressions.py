"""Prints the statements that carry no state as vector expressions.

A value that lacks the lanes' axis is in the first lane alone, until a broadcast spreads it.
"""

from contextlib import nullcontext

import torch

from lowering.ir import OPS, Axis, Buffer, Cast, Const, InRange, Map, Piece
from lowering.ir.dtypes import HALVES, NAMES, SMALL_INTEGERS, Number
from lowering.loops import (
    Address,
    Compute,
    Count,
    Fetch,
    LoopKernel,
    Mask,
    Put,
    Span,
    Spread,
    Var,
    Visitor,
    Window,
    Write,
    statements,
)
from lowering.passes.broadcast import unbroadcast
from lowering.passes.ranges import is_held_by
from lowering.printing.lines import Lines
from lowering.sizes import Size, normal
from lowering.targets.cpu.text import Narrowing, c_size, element_name, lane_type, literal

OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "neg": "-",
    "and": "&", "or": "|", "xor": "^", "not": "~", "shl": "<<", "shr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip


class ExpressionPrinter(Visitor):
    def __init__(self, loops: LoopKernel, held_as: Narrowing) -> None:
        self.code = Lines()
        self.kernel = loops.kernel
        self.held_as = held_as
        self.lane: Axis | None = None
        self.counts_lanes = False  # whether a loop along the lanes keeps their number in `n`
        self.arrays: dict[str, tuple[str, str]] = {}  # of scratch memory: the type and the count
        self.types: dict[str, str] = {}  # that the kernel has to define
        self._buffer_names = loops.kernel.buffer_names
        self.names: dict[Var, str] = {}
        # A store rounds by itself, so a value that is only stored need not be rounded before.
        self._exact = {
            var
            for each in statements(loops.body)
            for var in each.inputs
            if not (isinstance(each, Write) and each.window.place.dtype == var.dtype)
        }

    def span(self, span: Span) -> None:
        """Addresses are sums of the loops' counters, so positions need no name."""

    def spread(self, spread: Spread) -> None:
        source = spread.source
        if isinstance(source.value, Const) or self.lane not in spread.along:
            self.names[spread.result] = self.names[source]
        else:
            self.assign(spread.result, f"spread({self.names[source]})")

    def count(self, count: Count) -> None:
        self.assign(count.result, self.numbers(count.address, self.held_as(count.result.value)))

    def fetch(self, fetch: Fetch) -> None:
        window, place = fetch.window, fetch.window.place
        name, pointer = element_name(place.dtype), self.pointer(window)
        stride, count = window.address.stride(self.lane), self.lanes_in_use(window.mask)
        if offsets := self._offsets(window.address):
            text = f"gather({name}, {pointer}, {offsets}, {count})"
        elif stride == 0:
            text = f"first_{name}({pointer})"
        elif stride == 1:
            text = f"load_{name}({pointer}, {'LANES' if place.padded is self.lane else count})"
        else:
            text = f"load_strided_{name}({pointer}, {c_size(stride)}, {count})"
        held = self.held_as(fetch.result.value)
        self.assign(fetch.result, _converted(text, lane_type(place.dtype), held))
        if place.ahead:
            self.prefetch(f"{pointer} + {c_size(place.ahead)}")

    def prefetch(self, pointer: str) -> None:
        self.code(f"__builtin_prefetch({pointer});")

    def write(self, write: Write) -> None:
        source, dtype = write.source, write.window.place.dtype
        is_rounded = source in self._exact or not isinstance(source.value, Cast)
        self.store(
            write.window, self.get(source, lane_type(dtype)), is_rounded and source.dtype == dtype
        )

    def put(self, put: Put) -> None:
        window, combine, when = put.window, put.scatter.combine, put.when
        dtype, address = window.place.dtype, window.address
        name, new = element_name(dtype), self.get(put.source, lane_type(dtype))
        count, offsets = self.lanes_in_use(window.mask), self._offsets(address)
        is_shared = not (when and self.lane in unbroadcast(when.value).axes)
        if not offsets and address.stride(self.lane) == 1 and is_shared:
            old = f"load_{name}({self.pointer(window)}, {count})"
            guard = self.code.indented(f"if ({self.get(when)}[0]) {{", "}") if when else None
            with guard or nullcontext():
                vector = _applied(combine, [old, new], dtype) if combine else new
                self.store(window, vector, not combine and put.source.dtype == dtype)
            return
        offsets = offsets or f"convert(LANE_NUMBERS, vi64){scaled(address.stride(self.lane))}"
        chosen = f"first_lanes({count})" + (f" & {self.get(when)}" if when else "")
        arguments = [name, combine or "set", self.pointer(window), offsets, new, f"bits({chosen})"]
        self.code(f"scatter({', '.join(arguments)});")

    def compute(self, compute: Compute) -> None:
        result, operands = compute.result, compute.operands
        match result.value:
            case Const(number, dtype):
                self.names[result] = splat(number, dtype) if dtype == torch.bool else ""
            case Piece():
                self.assign(result, self.get(operands[0]))
            case Cast():
                self.assign(result, self._cast(operands[0], result))
            case InRange(source, size):
                held = self.held_as(source)
                count = self.lanes_in_use(compute.mask) if self.lane in result.axes else "1"
                arguments = f"{self.get(operands[0], held)}, {c_size(size)}, {count}, &strayed"
                if (held, wanted := self.held_as(result.value)) == (torch.int64, torch.int32):
                    self.assign(result, f"narrowed_in_range({arguments})")
                else:
                    checked = f"in_range_{NAMES[held]}({arguments})"
                    self.assign(result, _converted(checked, held, wanted))
            case Map(op):
                self.assign(result, self._map(op, operands, result))

    def assign(self, var: Var, text: str) -> None:
        self.names[var] = text if text.isidentifier() else self.code.name("v")
        if not text.isidentifier():
            kind = "bool" if var.dtype == torch.bool else NAMES[self.held_as(var.value)]
            self.code(f"const v{kind} {self.names[var]} = {text};")

    def get(self, var: Var, dtype: torch.dtype | None = None) -> str:
        """As a vector of `dtype`, by default of the type that its own dtype takes."""
        value, dtype = unbroadcast(var.value), dtype or lane_type(var.dtype)
        if not self.names[var]:
            assert isinstance(value, Const)
            return splat(value.number, dtype)
        return _converted(self.names[var], self.held_as(value), dtype)

    def lanes_in_use(self, mask: Mask) -> str:
        if self.lane is None:
            return "1"
        for span in (each for each in mask if each.axis is self.lane):
            return "n" if self.counts_lanes else c_size(span.sequence.valid)
        return "LANES"

    def numbers(self, address: Address, dtype: torch.dtype) -> str:
        name, stride = NAMES[dtype], address.stride(self.lane)
        start = f"splat_{name}({c_size(address.access.offset)})"
        if stride == 0:
            return start
        lanes = _converted("LANE_NUMBERS", torch.int32, dtype)
        return f"{start} + {lanes}" + ("" if stride == 1 else f" * ({name})({c_size(stride)})")

    def store(self, window: Window, vector: str, is_rounded: bool = False) -> None:
        name, pointer = element_name(window.place.dtype), self.pointer(window)
        if is_rounded and window.place.dtype == torch.bfloat16:  # for which that takes long
            name = f"rounded_{name}"
        stride, count = window.address.stride(self.lane), self.lanes_in_use(window.mask)
        if stride in (0, 1):
            count = "1" if stride == 0 else "LANES" if window.place.padded is self.lane else count
            self.code(f"store_{name}({pointer}, {vector}, {count});")
        else:
            self.code(f"store_strided_{name}({pointer}, {c_size(stride)}, {vector}, {count});")

    def pointer(self, window: Window) -> str:
        """To the first element. Lookups that are the same in every lane belong to it."""
        shared = ((v, s) for v, s in window.address.lookups.items() if self.lane not in v.axes)
        return " + ".join([self.unmoved(window), *(self.number(v) + scaled(s) for v, s in shared)])

    def unmoved(self, window: Window) -> str:
        """The pointer without any lookup."""
        memory, offset = window.place.memory, window.address.access.offset
        if isinstance(memory, Buffer):
            terms = [self._buffer_names[memory]]
        else:
            terms = [memory.name]
            self.arrays[memory.name] = element_name(memory.dtype), c_size(memory.count)
        terms += [f"({c_size(offset)})"] if offset != 0 else []
        return " + ".join(terms)

    def number(self, var: Var) -> str:
        """An integer that all lanes share."""
        return f"(i64){self._as_held(var)}[0]"

    def reserve(self, stem: str, c_type: str, count: Size) -> str:
        self.arrays[name := self.code.name(stem)] = c_type, c_size(count)
        return name

    def _as_held(self, var: Var) -> str:
        return self.get(var, self.held_as(var.value))

    def _offsets(self, address: Address) -> str:
        lookups = [(var, s) for var, s in address.lookups.items() if self.lane in var.axes]
        stride = address.stride(self.lane)
        if [s for _, s in lookups] == [1] and stride == 0:
            return self._as_held(lookups[0][0])
        terms = [f"{self.get(var)}{scaled(s)}" for var, s in lookups]
        if terms and stride != 0:
            terms.append(f"convert(LANE_NUMBERS, vi64){scaled(stride)}")
        return " + ".join(terms)

    def _map(self, op: str, args: tuple[Var, ...], result: Var) -> str:
        held = self.held_as(result.value)
        if OPS[op].compares:
            held = max((self.held_as(x.value) for x in args), key=lambda dtype: dtype.itemsize)
        if op == "where":
            branches = ", ".join(self.get(arg, held) for arg in args[1:])
            return f"where_{NAMES[held]}({self.get(args[0])}, {branches})"
        texts = [self.get(arg, held) for arg in args]
        if OPS[op].compares:
            return _compared(texts[0], OPERATORS[op], texts[1], held)
        return _applied(op, texts, held)

    def _cast(self, operand: Var, result: Var) -> str:
        source, held = self.held_as(operand.value), self.held_as(result.value)
        text = self.get(operand, source)
        if result.dtype == torch.bool:
            return _compared(text, "!=", f"splat_{NAMES[source]}(0)", source)
        if operand.dtype == torch.bool:
            return _converted(f"-{text}", source, held)
        if result.dtype == torch.uint8 and source.is_floating_point:  # eager goes through int64
            text, source = _converted(text, source, torch.int64), torch.int64
        text = _converted(text, source, held)
        is_rounded = result.dtype in (*SMALL_INTEGERS, *HALVES) and result in self._exact
        is_rounded = is_rounded and not is_held_by(operand.value, result.dtype)
        return f"round_to_{NAMES[result.dtype]}({text})" if is_rounded else text


def _applied(op: str, texts: list[str], dtype: torch.dtype) -> str:
    if op not in OPERATORS:
        return f"{op}_{NAMES[dtype]}({', '.join(texts)})"
    return f" {OPERATORS[op]} ".join(texts) if texts[1:] else OPERATORS[op] + texts[0]


def splat(number: Number, dtype: torch.dtype) -> str:
    held = lane_type(dtype)
    return f"splat_{NAMES[held]}({-int(number) if dtype == torch.bool else literal(number, held)})"


def _converted(text: str, source: torch.dtype, dtype: torch.dtype) -> str:
    return text if source == dtype else f"convert({text}, v{NAMES[dtype]})"


def _compared(left: str, operator: str, right: str, dtype: torch.dtype) -> str:
    if dtype.itemsize == 8:
        return f"compare_wide({left}, {operator}, {right})"
    return f"{left} {operator} {right}"


def scaled(stride: Size) -> str:
    return "" if normal(stride) == 1 else f" * (i64)({c_size(stride)})"
