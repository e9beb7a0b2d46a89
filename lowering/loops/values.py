"""Builds the values between stages, each where it is first needed and as far out as it can be."""

from collections.abc import Iterable, Mapping
from functools import partial

from lowering.ir import (
    Axis,
    Broadcast,
    Gather,
    Index,
    InRange,
    Iota,
    Load,
    Previous,
    Result,
    Scan,
    Stage,
    Value,
    walk,
    without,
)
from lowering.loops.nodes import (
    Address,
    Advance,
    Compute,
    Count,
    Fetch,
    Mask,
    Pick,
    Seed,
    Span,
    Spread,
    Statement,
    Var,
    Window,
)
from lowering.loops.scopes import Scopes
from lowering.passes.broadcast import unbroadcast
from lowering.schedule import Place, Placement


class Values:
    """For one sweep. Stages are none of its business: it finds their results, or their places."""

    def __init__(
        self, scopes: Scopes, placement: Placement, reads: Mapping[Value, Place] | None = None
    ) -> None:
        self._scopes = scopes
        self._placement = placement
        self._reads = reads or {}
        self._factors = {factor for dot in placement.kernel.dots for factor in dot.factors}

    def __getitem__(self, value: Value) -> Var:
        for each in walk([value], stop=self._is_leaf):
            result = self._scopes.find(each) or self._hoisted(each)
        return result

    def variable(self, value: Value) -> Var:
        return Var(value, self._scopes.indexing.along(value.axes))

    def is_zeroed(self, value: Value) -> bool:
        """A load can fill in the zeros that a product needs beyond its depth, at no cost."""
        return isinstance(value, Load) and value in self._factors

    def mask(self, axes: Iterable[Axis]) -> Mask:
        return tuple(self._span(axis) for axis in axes if self._scopes.indexing[axis].is_ragged)

    def address(self, index: Index) -> Address:
        access = self._scopes.indexing.access(index)
        spans = {axis: self._span(axis) for axis in access.sequences}
        return Address(access, spans, {self[v]: stride for v, stride in access.lookups.items()})

    def window(self, place: Place) -> Window:
        return Window(place, self.address(place.index), self.mask(place.index.axes))

    def operand(self, value: Value, in_place: bool) -> Var | Window:
        return self.in_place(value) if in_place else self[value]

    def in_place(self, value: Value) -> Window:
        """Where an operand lies. Along the axes that it is broadcast along, it has no stride."""
        place = self._place_of(value) or self._place_of(unbroadcast(value))
        assert place, f"a {type(value).__name__} has no place"
        return self.window(place)

    def _place_of(self, value: Value) -> Place | None:
        if value in self._reads:
            return self._reads[value]
        return Place(value.buffer, value.index) if isinstance(value, Load) else None

    def _is_leaf(self, value: Value) -> bool:
        is_given = isinstance(value, Stage | Result | Previous) or value in self._reads
        return is_given or self._scopes.find(value) is not None

    def _hoisted(self, value: Value) -> Var:
        # Repeating a value takes no work, so a broadcast goes wherever its source does.
        # Steps stay within one piece, so what stands for a piece may leave their loops.
        pieces = () if self._scopes.is_sealed else self._placement.pieces(value)
        axes = (*unbroadcast(value).axes, *pieces)
        place = self._place_of(value)
        needs = (*axes, *(place.index.lookups if place else value.operands))
        return self._scopes.once(value, needs, partial(self._emit, self.variable(value)))

    def _emit(self, result: Var) -> Var:
        self._scopes.emit(self._statement(result))
        return result

    def _statement(self, result: Var) -> Statement:
        value = result.value
        if place := self._place_of(value):
            return Fetch(result, self.window(place), self.is_zeroed(value))
        match value:
            case Broadcast(source, along):
                return Spread(result, self[source], along)
            case Iota(index):
                return Count(result, self.address(index))
            case Gather(source, over, index):
                return Pick(result, self[source], over, self.address(index))
            case Scan(_, source):
                return Advance(result, self[source], self._seed(value))
            case Stage() | Result() | Previous():
                raise AssertionError(f"a {type(value).__name__} is read before it is made")
        mask = self.mask(value.axes) if isinstance(value, InRange) else ()
        return Compute(result, tuple(map(self.__getitem__, value.operands)), mask)

    def _seed(self, scan: Scan) -> Seed | None:
        indexing, (axis,) = self._scopes.indexing, scan.over
        if indexing[axis].start == 0:
            return None
        seed = Seed(scan, indexing.along(without(scan.axes, scan.over)))
        self._scopes.before_loops(axis, seed)
        return seed

    def _span(self, axis: Axis) -> Span:
        key = axis, self._scopes.indexing[axis]
        return self._scopes.once(key, [axis], partial(self._new_span, axis))

    def _new_span(self, axis: Axis) -> Span:
        indexing = self._scopes.indexing
        length = next((level.span for level in indexing.levels(axis)), axis.size)
        self._scopes.emit(span := Span(axis, indexing[axis], length))
        return span
