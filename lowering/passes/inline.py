"""Fusion proper: makes one kernel of a group of tensors, by inlining what is read."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from lowering.ir import (
    Axis,
    Const,
    Cutoff,
    Dot,
    Gather,
    Index,
    Iota,
    Kernel,
    Load,
    Map,
    Origin,
    Patch,
    Read,
    Result,
    Scan,
    Scatter,
    Stage,
    Store,
    Tensor,
    TopK,
    Value,
    ordered,
    walk,
)
from lowering.ir.rewrite import Interner
from lowering.passes.simplify import simplify
from lowering.passes.unify import AxisClasses
from lowering.refusal import Refusal
from lowering.sizes import Size, Sizes, contiguous_strides, product

MOST_VALUES = 400
MOST_NESTED = 8  # loads whose addresses each depend on the last
IN_MEMORY = "a scatter works on a tensor in memory"
Position = tuple[Index, ...]
# Work on one value, which yields each element that it needs and is sent it. Plain recursion would
# outgrow Python's stack on a long chain of operators.
Building = Generator[tuple[Tensor, Position], Value, Value]


def inline(outputs: Sequence[Tensor], is_loaded: Callable[[Tensor], bool], sizes: Sizes) -> Kernel:
    """The kernel that stores `outputs`, computing all that it reads but what `is_loaded` picks.

    An elementwise tensor is computed wherever it is read. A stage is computed once, over axes of
    its own, and each read of it asks for those to be the reader's; what cannot be is a `Gather`.
    """
    classes = AxisClasses(sizes)
    for output in outputs:
        body = output.body
        classes.add_scope(output, body.along if isinstance(body, Patch) else output.axes)
    while True:
        changes = classes.changes
        attempt = _Attempt(classes, is_loaded)
        stores = tuple(map(attempt.store, outputs))
        for first, second in attempt.wishes():
            classes.unite(first, second)
        if classes.changes == changes:
            return Kernel(stores, independent_axes(stores), tuple(attempt.origins))


def independent_axes(stores: Sequence[Store]) -> tuple[Axis, ...]:
    shared = set.intersection(*(set(store.axes) for store in stores))
    for value in walk(stores):
        if isinstance(value, Stage):
            shared &= set(value.axes)
        if isinstance(value, Gather | Scan | Scatter):
            shared -= set(value.over)
        if isinstance(value, TopK):
            shared -= {value.rank}
    return ordered(shared)


def _matching_runs(seen: Sequence[Size], real: Sequence[Size]) -> Iterator[tuple[slice, slice]]:
    """Cut two shapes of one tensor into the shortest runs of dimensions with equal products."""
    start = real_start = 0
    for stop in range(1, len(seen)):
        size = product(seen[start:stop])
        for real_stop in range(real_start + 1, len(real)):
            if product(real[real_start:real_stop]) == size:
                yield slice(start, stop), slice(real_start, real_stop)
                start, real_start = stop, real_stop
                break
    yield slice(start, None), slice(real_start, None)


def _as_index(value: Value) -> Index:
    if isinstance(value, Const):
        return Index(constant=value.number)
    return value.index if isinstance(value, Iota) else Index.of(value)


class _Attempt:
    """One round of inlining, with the axes as they stand. It notes which it wishes were united."""

    def __init__(self, classes: AxisClasses, is_loaded: Callable[[Tensor], bool]) -> None:
        self.classes = classes
        self.is_loaded = is_loaded
        self.intern = Interner()
        self.origins: dict[Origin, None] = {}
        self.elements: dict[tuple[Tensor, Position], Value] = {}
        self.stages: dict[Stage | Scan, Stage | Scan] = {}
        self.stage_reads: list[tuple[Index, Index]] = []
        self.uses: dict[Tensor, list[Position]] = defaultdict(list)
        self.nesting: dict[Value, int] = {}  # of each load
        self.in_product = False

    def wishes(self) -> Iterator[tuple[Index, Index]]:
        """First what saves a gather, then what lets two uses of a tensor share their work."""
        yield from self.stage_reads
        for uses in self.uses.values():
            for first, second in pairwise(uses):
                yield from zip(first, second, strict=True)

    def store(self, tensor: Tensor) -> Store:
        if isinstance(tensor.body, Patch):
            return self._scatter(tensor, tensor.body)
        position = tuple(map(self.classes.position, tensor.axes))
        offset = Index.offset(position, tensor.buffer.strides)
        return Store(tensor.buffer, offset, self._built(self._element(tensor, position)))

    def _scatter(self, tensor: Tensor, patch: Patch) -> Scatter:
        if (base := tensor.overwrites) and base.body is not None and not self.is_loaded(base):
            raise Refusal(IN_MEMORY)
        at = {axis: self.classes.position(axis) for axis in patch.along}

        def built(value: Value) -> Value:
            return self._built(self._value(value, at))

        offset = Index.offset(patch.position, tensor.buffer.strides)
        index = offset.substitute(lambda v: at[v] if isinstance(v, Axis) else _as_index(built(v)))
        value, when = built(patch.value), patch.when and built(patch.when)
        self.origins[tensor.origin] = None
        start = patch.base.number if isinstance(patch.base, Const) else None
        over = self.classes.find(patch.over)
        return Scatter(tensor.buffer, index, value, over, patch.combine, when, start)

    def _built(self, building: Building) -> Value:
        stack, built = [building], None
        while stack:
            try:
                needed = next(stack[-1]) if built is None else stack[-1].send(built)
            except StopIteration as finished:
                stack.pop()
                built = finished.value
            else:
                stack.append(self._element(*needed))
                built = None
        assert built is not None
        return built

    def _element(self, tensor: Tensor, position: Position) -> Building:
        if known := self.elements.get((tensor, position)):
            return known
        if len(self.intern) > MOST_VALUES:
            raise Refusal(f"a kernel has at most {MOST_VALUES} operations")
        if not self.in_product:
            self.uses[tensor].append(position)
        value: Value
        if tensor.body is None or self.is_loaded(tensor):
            value = self.intern(Load(tensor.buffer, Index.offset(position, tensor.buffer.strides)))
            before = (self.nesting.get(each, 0) for each in walk(value.operands))
            self.nesting[value] = 1 + max(before, default=0)
            if self.nesting[value] > MOST_NESTED:
                raise Refusal(f"a kernel has at most {MOST_NESTED} lookups in a chain")
        elif tensor.is_in_memory:
            raise Refusal(IN_MEMORY)
        else:
            if tensor.stage:
                value = yield from self._read_stage(tensor, tensor.stage, position)
            else:
                value = yield from self._value(tensor.body, dict(zip(tensor.axes, position)))
            self.origins[tensor.origin] = None
        self.elements[tensor, position] = value
        return value

    def _value(self, value: Value, at: Mapping[Axis, Index]) -> Building:
        if isinstance(value, Map) and value.op == "where":
            condition = yield from self._value(value.args[0], at)
            if isinstance(condition, Const):  # as where a slice reads one piece of a cat
                return (yield from self._value(value.args[1 if condition.number else 2], at))
        built = {}
        for operand in value.operands:
            built[operand] = yield from self._value(operand, at)

        def variable(name: Axis | Value) -> Index:
            return at[name] if isinstance(name, Axis) else _as_index(built[name])

        if isinstance(value, Read):
            seen = tuple(index.substitute(variable) for index in value.index)
            return (yield value.tensor, self._locate(value, seen))
        if isinstance(value, Iota):
            return self._number(value.index.substitute(variable))
        return self.intern(simplify(value.map_parts(built.__getitem__)))

    def _locate(self, read: Read, seen: Position) -> Position:
        """The position in the tensor itself."""
        tensor = read.tensor
        if read.shape == tensor.shape:
            return seen
        position: list[Index] = []
        for seen_run, run in _matching_runs(read.shape, tensor.shape):
            flat = Index.offset(seen[seen_run], contiguous_strides(read.shape[seen_run]))
            position += self._unflatten(flat, tensor, run)
        return tuple(position)

    def _unflatten(self, flat: Index, tensor: Tensor, run: slice) -> list[Index]:
        position: list[Index] = [Index()] * len(tensor.shape[run])
        dims = [dim for dim, size in enumerate(tensor.shape[run]) if size != 1]
        if not dims:
            return position
        shape, strides = tensor.shape[run], tensor.buffer.strides[run]
        adjoin = all(strides[a] == product((strides[b], shape[b])) for a, b in pairwise(dims))
        if adjoin and (tensor.body is None or self.is_loaded(tensor)):
            dims = dims[-1:]  # in memory, the last dimension can simply run on into the others
        for dim in reversed(dims[1:]):
            flat, position[dim] = self._divide(flat, shape[dim])
        position[dims[0]] = flat
        return position

    def _divide(self, index: Index, divisor: Size) -> tuple[Index, Index]:
        if affine := self.classes.divide(index, divisor):
            return affine
        operands = (self._number(index), self._number(Index(constant=divisor)))
        quotient, remainder = (self.intern(Map(op, operands)) for op in ("floordiv", "mod"))
        return Index.of(quotient), Index.of(remainder)

    def _number(self, index: Index) -> Value:
        """An index as a value."""
        terms = []
        for lookup, stride in index.lookups.items():
            factor = self._number(Index(constant=stride))
            terms.append(lookup if stride == 1 else self.intern(Map("mul", (lookup, factor))))
        if index.strides or not isinstance(index.constant, int):
            terms.append(self.intern(Iota(Index(index.strides, index.constant))))
        elif index.constant or not terms:
            terms.append(self.intern(Const(index.constant, torch.int64)))
        while len(terms) > 1:
            terms.append(self.intern(Map("add", (terms.pop(), terms.pop()))))
        return terms[0]

    def _read_stage(self, tensor: Tensor, stage: Stage | Scan, position: Position) -> Building:
        moved = {
            axis: index
            for axis, index in zip(tensor.axes, position, strict=True)
            if axis.size != 1 and self.classes.position(axis) != index
        }
        self.stage_reads += [(Index.of(axis), index) for axis, index in moved.items()]
        result = yield from self._stage(tensor, stage)
        if isinstance(tensor.body, Result):
            result = self.intern(tensor.body.map_parts({stage: result}.__getitem__))
        moved = {a: i for a, i in moved.items() if set(self.classes.find([a])) & set(result.axes)}
        if not moved:
            return result
        index = Index.offset(moved.values(), contiguous_strides(axis.size for axis in moved))
        return self.intern(Gather(result, self.classes.find(moved), index))

    def _stage(self, tensor: Tensor, stage: Stage | Scan) -> Building:
        if stage not in self.stages:
            scope = (*tensor.axes, *stage.over)
            rank = stage.rank if isinstance(stage, TopK) else None
            unsplit = stage.over[0] if isinstance(stage, Scan | Cutoff) else rank
            self.classes.add_scope(stage, scope, unsplit)
            at = {axis: self.classes.position(axis) for axis in scope}
            outside, self.in_product = self.in_product, isinstance(stage, Dot)
            operands = {}
            for operand in stage.operands:
                operands[operand] = yield from self._value(operand, at)
            built = stage.map_parts(operands.__getitem__)
            self.in_product = outside
            if isinstance(built, TopK) and rank:
                built = replace(built, rank=self.classes.find([rank])[0])
            self.stages[stage] = self.intern(replace(built, over=self.classes.find(stage.over)))
        return self.stages[stage]
