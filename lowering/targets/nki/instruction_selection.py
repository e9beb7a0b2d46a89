"""Instruction selection: rewrites a kernel with the operators and types that the chip has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch

from lowering import ir
from lowering.ir import Axis, Buffer, Index, Kernel, Value, volume, without
from lowering.ir.dtypes import HALVES, extremes
from lowering.passes.broadcast import unbroadcast
from lowering.refusal import Refusal
from lowering.targets.nki import bits, functions, tables
from lowering.targets.nki.chips import PARTITIONS
from lowering.targets.nki.collisions import check_update, with_scattered_rows
from lowering.targets.nki.floats import Floats
from lowering.targets.nki.instructions import (
    ROUNDINGS,
    Columns,
    IntegerDot,
    Numbering,
    Recalled,
    stored_as,
    words,
)
from lowering.targets.nki.integers import EXACT, NO_INT64, Integers, Limbs
from lowering.targets.nki.quotients import ExactQuotient
from lowering.targets.nki.regular import extent, without_gaps, without_limits
from lowering.targets.nki.scan_selection import float_scan, integer_scan

Spans = Mapping[Buffer, tuple[int, int]]

_NAMES = {
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"},
    **{"gt": "greater", "ge": "greater_equal", "add": "add", "sub": "subtract", "mul": "multiply"},
}
_WHOLE_BFLOAT16 = 256  # it holds every whole number up to this


@dataclass(frozen=True, eq=False)
class SelectedKernel:
    """The rewritten kernel. An int64 buffer whose values fit has become an int32 one."""

    kernel: Kernel
    inside: Mapping[Buffer, Buffer]  # for each of the original kernel's
    spans: Spans  # the bounds of the original kernel's int64 results that fit


def check_value(value: Value) -> None:
    if value.dtype == torch.float64:
        raise Refusal("the chip has no float64")
    if isinstance(value, ir.Map) and value.op in ("sin", "cos"):
        raise Refusal("the chip's sine is valid only between -pi and pi, and it has no cosine")
    if isinstance(value, ir.Map) and value.op == "fmod":
        raise Refusal(
            "the chip has no remainder, and only that by a power of two is cheap to build"
        )


def check_extents(kernel: Kernel) -> None:
    if any(extent(buffer) * words(buffer.dtype) >= 2**31 for buffer in kernel.buffer_names):
        raise Refusal("NKI counts in 32 bits, so a tensor has fewer than 2**31 elements")


def select_instructions(kernel: Kernel, spans: Spans) -> SelectedKernel:
    """`spans` bounds the int64 inputs that an earlier step of the same launch wrote."""
    check_extents(kernel)
    check_update(kernel)
    selector = _Selector(with_scattered_rows(without_limits(kernel)), spans)
    stores = tuple(map(selector.store, selector.kernel.stores))
    inside = {buffer: selector.narrowed.get(buffer, buffer) for buffer in kernel.inputs}
    inside |= {old.buffer: new.buffer for old, new in zip(kernel.stores, stores, strict=True)}
    return SelectedKernel(replace(selector.kernel, stores=stores), inside, selector.result_spans)


class _Selector:
    """A float or a boolean becomes one value, and an integer its limbs."""

    def __init__(self, kernel: Kernel, spans: Spans) -> None:
        self.kernel = kernel
        self.spans = spans
        self.narrowed = {buffer: replace(buffer, dtype=torch.int32) for buffer in spans}
        self.result_spans: dict[Buffer, tuple[int, int]] = {}
        self.f = Floats()
        self.i = Integers(self.f)
        self.searches: dict[Value, ir.TopK] = {}
        self.tables = 0
        self.results: dict[Value, Limbs] = {}
        for value in kernel.values:
            if not isinstance(value, ir.Store):
                check_value(value)
                self.results[value] = self._select(value)

    def store(self, store: ir.Store) -> ir.Store:
        (buffer, index), x = without_gaps(store), self.results[store.value]
        if isinstance(store, ir.Scatter):
            return self._scatter(replace(store, buffer=buffer))
        if not _is_integer(buffer.dtype):
            return ir.Store(buffer, index, self.f.convert(x[0], buffer.dtype))
        if buffer.dtype == torch.int64 and self.i.fits(x, torch.int32):
            self.result_spans[store.buffer] = self.i.span(x)
            buffer = replace(buffer, dtype=torch.int32)
        return ir.Store(buffer, index, self.i.pack(x, buffer.dtype))

    def _scatter(self, scatter: ir.Scatter) -> ir.Scatter:
        x, dtype = self.results[scatter.value], scatter.dtype
        if scatter.combine == "mul" and _is_integer(dtype):
            raise Refusal("the chip multiplies in float32, which is exact only up to 2**24")
        value = self.i.pack(x, dtype) if _is_integer(dtype) else self.f.convert(x[0], dtype)
        when = scatter.when and self.results[scatter.when][0]
        return replace(scatter, index=self._address(scatter), value=value, when=when)

    def _select(self, value: Value) -> Limbs:
        f, i, results = self.f, self.i, self.results
        match value:
            case ir.Const(number, dtype):
                return i.constant(int(number)) if _is_integer(dtype) else (f.value(number),)
            case ir.Iota(index):
                return self._count(index)
            case ir.Load():
                return self._load(value)
            case ir.Broadcast(source):
                return results[source]
            case ir.Cast(source, dtype):
                return self._cast(source, dtype)
            case ir.Map("where", (test, _, otherwise)) if self._is_never_negative(test, otherwise):
                return results[otherwise]
            case ir.Map("where", (test, chosen, otherwise)):
                (mask,), x, y = results[test], results[chosen], results[otherwise]
                if _is_integer(value.dtype):
                    return i.where(mask, x, y)
                return (f.where(mask, x[0], y[0], stored_as(value.dtype)),)
            case ir.Map("and", (shifted, mask)) if field := self._field(shifted, mask):
                return field
            case ir.Map("shl" | "shr" as op, (source, places)):
                return bits.shift(i, op, results[source], results[places], value.dtype)
            case ir.Map("mul", (left, right)) if _is_integer(value.dtype):
                return bits.multiply(i, results[left], results[right], value.dtype)
            case ir.Map("popcount", (source,)):
                return bits.popcount(i, results[source], value.dtype)
            case ir.Map(op, args) if _is_integer(args[0].dtype):
                found = self._integer_map(op, *(results[arg] for arg in args))
                return i.wrap(found, value.dtype) if _is_integer(value.dtype) else found
            case ir.Map(op, args):
                return (self._float_map(value, *(results[arg][0] for arg in args)),)
            case ir.InRange(source, size):
                return (self._checked(results[source], size),)
            case ir.Reduce(over, source, reducer):
                if _is_integer(value.dtype):
                    return i.wrap(i.reduce(reducer, results[source], over), value.dtype)
                return (f.reduce(reducer, results[source][0], over),)
            case ir.Scan(_, source) if _is_integer(value.dtype):
                return integer_scan(i, value, results[source])
            case ir.Scan(_, source):
                return (float_scan(f, value, results[source][0]),)
            case ir.TopK():
                return self._topk(value)
            case ir.Positions(topk):
                return i.unpack(f.intern(Columns(self.searches[topk])), 0, volume(topk.over) - 1)
            case ir.Dot():
                return self._product(value)
            case ir.Piece(source):
                return (f.intern(replace(value, value=results[source][0])),)
            case ir.Previous(piece, number, along):
                return (f.intern(Recalled(cast(ir.Piece, results[piece][0]), number, along)),)
            case ir.Carry(_, updated):
                state = tuple(f.convert(results[x][0], torch.float32) for x in updated)
                return (f.intern(replace(value, updated=state)),)
            case ir.Component():
                return (f.intern(value.map_parts(lambda carry: results[carry][0])),)
            case ir.Gather():
                return self._gather(value)
        raise Refusal(f"the target has no {type(value).__name__}")

    def _count(self, index: Index) -> Limbs:
        if not index.terms:
            return self.i.constant(index.constant)
        reaches = [stride * (axis.size - 1) for axis, stride in index.strides.items()]
        low = index.constant + sum(reach for reach in reaches if reach < 0)
        high = index.constant + sum(reach for reach in reaches if reach > 0)
        if max(-low, high) >= 2**31:
            raise Refusal(NO_INT64)
        return self.i.unpack(self.f.intern(Numbering(index)), low, high)

    def _address(self, access: ir.Load | ir.Scatter) -> Index:
        index = access.index

        def variable(name: Axis | Value) -> Index:
            if isinstance(name, Axis):
                return Index.of(name)
            # A lookup is in range, so however wide its type, it is small if the tensor is.
            is_small = extent(access.buffer) <= EXACT * abs(index.lookups[name])
            return Index.of((self.i.as_float if is_small else self.i.single)(self.results[name]))

        is_indirect = index.lookups or (isinstance(access, ir.Scatter) and not access.is_plain)
        if is_indirect and min(index.strides.values(), default=0) < 0:
            raise Refusal("an indirect transfer cannot run backwards")
        return index.substitute(variable)

    def _load(self, load: ir.Load) -> Limbs:
        spans = {found: self.i.span(self.results[found]) for found in load.index.lookups}
        if gather := tables.as_gather(load, spans, self.kernel, f"t{self.tables}"):
            self.tables += 1
            self.results[gather.value] = self._select(gather.value)
            return self._gather(gather)
        buffer = self.narrowed.get(load.buffer, load.buffer)
        tile = self.f.intern(ir.Load(buffer, self._address(load)))
        if load.dtype.is_floating_point:
            return (tile,)
        low, high = self.spans.get(load.buffer) or extremes(load.dtype)
        return self.i.unpack(tile, int(low), int(high))

    def _cast(self, source: Value, dtype: torch.dtype) -> Limbs:
        x = self.results[source]
        if _is_integer(dtype):
            if source.dtype.is_floating_point:
                if dtype == torch.int64:
                    return self.i.of_whole(self.f.whole("trunc", x[0]))
                if isinstance(source, ir.Map) and source.op == "round":
                    x = self.results[source.args[0]]
                elif not (isinstance(source, ir.Map) and source.op in ROUNDINGS):
                    x = (self.f.whole("trunc", x[0]),)
                x = self.i.nearest(x[0])
            return self.i.wrap(x, dtype)
        number = self.i.as_float(x)
        if dtype == torch.bool:
            return (self.f.apply("not_equal", number, 0),)
        return (self.f.convert(number, dtype) if dtype in HALVES else number,)

    def _float_map(self, value: ir.Map, x: Value, *others: Value) -> Value:
        f, op = self.f, value.op
        match op:
            case "and" | "or" | "xor":
                return f.apply(f"logical_{op}", x, *others)
            case "not":
                return f.apply("equal", x, 0)
            case "neg":
                return f.negative(x)
            case "maximum" | "minimum":
                return f.extreme(op, x, *others)
            case "div":
                return f.divide(x, others[0], exactly=isinstance(value, ExactQuotient))
            case "pow":
                return functions.power(f, x, *others)
            case "atan":
                return functions.arctangent(f, x)
            case "log" | "sqrt" | "rsqrt":
                return f.of_positive(op, x)
            case "abs" | "exp" | "tanh" | "sigmoid" | "erf":
                return f.apply(op, x)
        if op in ROUNDINGS:
            return f.whole(op, x)
        if op in _NAMES:
            return f.apply(_NAMES[op], x, *others)
        raise Refusal(f"the chip has no {op}")

    def _integer_map(self, op: str, x: Limbs, y: Limbs = ()) -> Limbs:
        i = self.i
        match op:
            case "add" | "sub":
                return i.arithmetic(_NAMES[op], x, y)
            case "neg" | "not":
                return i.arithmetic("subtract", i.constant(0 if op == "neg" else -1), x)
            case "abs":
                return i.extreme("maximum", x, self._integer_map("neg", x))
            case "maximum" | "minimum":
                return i.extreme(op, x, y)
            case "and" | "or" | "xor":
                return i.bitwise(f"bitwise_{op}", x, y)
            case "floordiv" | "mod" if isinstance(divisor := i.single(y), ir.Const):
                return i.long_division(x, int(divisor.number))[op == "mod"]
        if op in _NAMES:
            return (i.compare(_NAMES[op], x, y),)
        raise Refusal(f"the chip has no {op} of integers")

    def _is_never_negative(self, test: Value, x: Value) -> bool:
        """Whether this is the test that wraps a negative index around, of one that has no sign."""
        if not (isinstance(test, ir.Map) and test.op == "lt" and test.args[0] is x):
            return False
        if not _is_integer(x.dtype):
            return False
        return self.i.span(self.results[x])[0] >= self.i.span(self.results[test.args[1]])[1]

    def _field(self, shifted: Value, mask: Value) -> Limbs | None:
        match unbroadcast(shifted), unbroadcast(mask):
            case ir.Map("shr", (source, places)), ir.Const(number):
                return bits.field(self.i, self.results[source], self.results[places], int(number))
        return None

    def _product(self, dot: ir.Dot) -> Limbs:
        f, i = self.f, self.i
        choice = dot.choice and f.convert(i.as_float(self.results[dot.choice]), torch.float32)
        if dot.dtype.is_floating_point:
            left, right = (f.convert(self.results[x][0], x.dtype) for x in dot.factors)
            return (f.intern(ir.Dot(dot.over, left, right, dot.groups, choice)),)
        reaches = [max(map(abs, i.span(self.results[x]))) for x in dot.factors]
        term, depth = math.prod(reaches), volume(dot.over)
        if max(reaches) > _WHOLE_BFLOAT16 or term * depth >= 2**31:
            raise Refusal("the chip multiplies integer matrices only of 8 bits, into 32")
        left, right = (f.convert(self.results[x][0], torch.bfloat16) for x in dot.factors)
        parts = dot.over, left, right, dot.groups, choice
        is_exact = term * depth <= EXACT
        sums = ir.Dot(*parts) if is_exact else IntegerDot(*parts, EXACT // (term * PARTITIONS))
        return i.wrap(i.unpack(f.intern(sums), -term * depth, term * depth), dot.dtype)

    def _checked(self, x: Limbs, size: int) -> Value:
        f = self.f
        low, high = self.i.span(x)
        if len(x) == 1 and low >= 0 and high < size:
            return x[0]
        if size > EXACT:
            raise Refusal("the chip checks indices in float32, which is exact only up to 2**24")
        index = self.i.as_float(x)
        tests = f.apply("greater_equal", index, 0), f.apply("less", index, size)
        is_valid = f.apply("logical_and", *tests)
        return f.bounded(f.apply("check", f.where(is_valid, index, 0), is_valid), 0, size - 1)

    def _topk(self, topk: ir.TopK) -> Limbs:
        f, x = self.f, self.results[topk.value]
        if _is_integer(topk.dtype):
            if not self.i.fits(x, torch.int32):
                return self._best_of_wide(topk)
            keys = f.convert(x[0], torch.float32) if len(x) == 1 else self.i.pack(x, torch.int32)
            search = self.searches[topk] = f.intern(replace(topk, value=keys))
            return self.i.unpack(search, *self.i.span(x))
        keys = x[0] if x[0].dtype.is_floating_point else f.convert(x[0], torch.float32)
        if topk.largest == topk.nan_first:
            self.searches[topk] = f.intern(replace(topk, value=keys))
            return (self.searches[topk],)
        mirrored = replace(topk, value=f.negative(keys), largest=topk.nan_first)
        self.searches[topk] = f.intern(mirrored)
        return (f.negative(self.searches[topk]),)

    def _best_of_wide(self, topk: ir.TopK) -> Limbs:
        """The extreme, limb by limb, and then the first place that holds it."""
        if topk.k > 1:
            raise Refusal(NO_INT64)
        x = self.results[topk.value]
        best = self.i.reduce(ir.MAX if topk.largest else ir.MIN, x, topk.over)
        is_best = self.f.convert(self.i.compare("equal", x, best), torch.float32)
        search = replace(topk, value=is_best, largest=True, nan_first=True)
        self.searches[topk] = self.f.intern(search)
        return best

    def _gather(self, gather: ir.Gather) -> Limbs:
        """The chip gathers within a partition, by a position among all that the partition holds."""
        if isinstance(gather.value, ir.Dot):
            raise Refusal("a product is not kept on chip, so nothing can gather from it")
        f, i = self.f, self.i
        kept = without(gather.value.axes, (*self.kernel.rows, *gather.over))
        index = gather.index + Index.flat(kept) * volume(gather.over)
        affine = Index(index.strides, index.constant)
        terms = [] if index.lookups and affine == Index() else [i.single(self._count(affine))]
        for lookup, stride in index.lookups.items():
            found = i.as_float(self.results[lookup])
            terms.append(found if stride == 1 else f.apply("multiply", found, stride))
        while len(terms) > 1:
            terms.append(f.apply("add", terms.pop(), terms.pop()))
        position = Index.of(f.convert(terms[0], torch.uint32))

        def pick(limb: Value) -> Value:
            if isinstance(limb, ir.Const):
                return limb
            picked = f.intern(ir.Gather(limb, (*kept, *gather.over), position))
            return f.bounded(picked, *f.bounds[limb]) if limb in f.bounds else picked

        return tuple(map(pick, self.results[gather.value]))


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool
