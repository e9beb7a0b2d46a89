"""Prints the lookups that all lanes share as plain C numbers, and asks early for their rows.

In vectors, the chain from an index to its address would outlast a miss of the cache, and so keep
the processor from starting on the next. Any shared int64 is a number too: its vector takes two
registers, which compilers fill by way of memory.
"""

import torch

from lowering.ir import OPS, Buffer, Cast, Const, InRange, Map, Value, walk
from lowering.ir.dtypes import NAMES
from lowering.loops import Compute, Count, Fetch, LoopKernel, Put, Spread, Var, Window, statements
from lowering.passes.broadcast import unbroadcast
from lowering.sizes import is_static, product
from lowering.targets.cpu.expressions import OPERATORS, ExpressionPrinter, scaled
from lowering.targets.cpu.text import Narrowing, c_size, lane_type, literal

AHEAD = 12  # lookups
LARGE_TABLE = 1 << 20  # bytes
SMALL_TABLE = 16  # elements, as in `memory.h`
_INTEGERS = (torch.int32, torch.int64)
_FORMS = {
    "where": "{} ? {} : {}",
    "maximum": "most({}, {})",
    "minimum": "least({}, {})",
    "shr": "(i64){} >> {}",
}


class LookupPrinter(ExpressionPrinter):
    def __init__(self, loops: LoopKernel, held_as: Narrowing) -> None:
        super().__init__(loops, held_as)
        addresses = (address for each in statements(loops.body) for address in each.addresses)
        self._in_lookups = set(walk(var.value for each in addresses for var in each.lookups))
        self._numbers: dict[Var, str] = {}
        self._guesses: dict[Var, str] = {}  # of the value some steps later, unchecked

    def number(self, var: Var) -> str:
        if isinstance(constant := unbroadcast(var.value), Const):
            return literal(constant.number, torch.int64)
        if var in self._numbers:
            return self._numbers[var]
        return "-" * (var.dtype == torch.bool) + super().number(var)  # a lane's truth is -1

    def spread(self, spread: Spread) -> None:
        super().spread(spread)
        if self.lane not in spread.result.axes and spread.source in self._numbers:
            self._numbers[spread.result] = self._numbers[spread.source]

    def count(self, count: Count) -> None:
        if not self._is_shared(count.result):
            return super().count(count)
        self._declare(count.result, c_size(count.address.access.offset))

    def fetch(self, fetch: Fetch) -> None:
        window = fetch.window
        if entries := self._small_table(window):
            (index,) = window.address.lookups
            arguments = f"{self.pointer(window)}, {entries}, {self.get(index, torch.int32)}"
            return self.assign(fetch.result, f"look_up_{NAMES[window.place.dtype]}({arguments})")
        if not (self._is_shared(fetch.result) and window.place.dtype in _INTEGERS):
            super().fetch(fetch)
            return self._prefetch(window)
        pointer = f"({self.pointer(window)})"
        self._declare(fetch.result, f"*{pointer}")
        for axis, span in window.address.spans.items():
            if window.address.stride(axis) == 1 and isinstance(window.place.memory, Buffer):
                exists = f"{c_size(span.sequence.start + AHEAD)} < {c_size(axis.length)}"
                self._guesses[fetch.result] = f"{pointer}[{exists} ? {AHEAD} : 0]"

    def put(self, put: Put) -> None:
        super().put(put)
        self._prefetch(put.window)

    def compute(self, compute: Compute) -> None:
        result, operands = compute.result, compute.operands
        is_exact = all(each.dtype in (*_INTEGERS, torch.bool) for each in operands)
        form = self._is_shared(result) and is_exact and _form(result.value)
        if not form:
            return super().compute(compute)
        self._declare(result, form.format(*map(self.number, operands)))
        # A check, a cast and the wrapping of negative indices mostly leave their last operand.
        is_like = not isinstance(result.value, Map) or result.value.op == "where"
        if is_like and operands[-1] in self._guesses:
            self._guesses[result] = self._guesses[operands[-1]]

    def _small_table(self, window: Window) -> int:
        """Its length, if each lane picks from a table of floats that registers can hold."""
        table, address = window.place.memory, window.address
        if not isinstance(table, Buffer) or not table.dtype.is_floating_point or address.spans:
            return 0
        picks = [stride for var, stride in address.lookups.items() if self.lane in var.axes]
        is_whole = address.access.offset == 0 and table.strides == (1,) and table.dtype.itemsize < 8
        if picks != [1] or len(address.lookups) > 1 or not is_whole:
            return 0
        (length,) = table.shape
        return length if is_static(length) and length <= SMALL_TABLE else 0

    def _is_shared(self, var: Var) -> bool:
        is_index = var.dtype in (*_INTEGERS, torch.bool) and var.value in self._in_lookups
        return (is_index or var.dtype == torch.int64) and self.lane not in var.axes

    def _declare(self, var: Var, text: str) -> None:
        name = self._numbers[var] = self.code.name("at")
        self.code(f"const {NAMES[lane_type(var.dtype)]} {name} = {text};")
        sign = "-" if var.dtype == torch.bool else ""
        self.names[var] = f"splat_{NAMES[self.held_as(var.value)]}({sign}{name})"  # it may divide

    def _prefetch(self, window: Window) -> None:
        table, lookups = window.place.memory, window.address.lookups
        if not (isinstance(table, Buffer) and lookups and lookups.keys() <= self._guesses.keys()):
            return
        size = product(table.shape) * table.dtype.itemsize
        if not is_static(size) or size >= LARGE_TABLE:
            later = (f"{self._guesses[var]}{scaled(stride)}" for var, stride in lookups.items())
            self.code(f"__builtin_prefetch({' + '.join([self.unmoved(window), *later])});")


def _form(value: Value) -> str | None:
    """With a place for each operand."""
    match value:
        case InRange(_, size):
            return f"in_range({{}}, {c_size(size)}, &strayed)"
        case Cast(source, dtype) if torch.bool not in (source.dtype, dtype):
            return "{}"
        case Map(op, (_, _)) if OPS[op].compares or op in ("add", "sub", "mul", "and"):
            return f"{{}} {OPERATORS[op]} {{}}"
        case Map(op):
            return _FORMS.get(op)
    return None
