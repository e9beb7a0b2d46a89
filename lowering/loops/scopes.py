"""The loops that are open while a kernel is built, and hoisting out of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from lowering.ir import Axis, Index
from lowering.loops.nodes import Body, Loop, Statement
from lowering.schedule import Constraint, Grid, Indexing, Runs, Whole
from lowering.schedule.skipping import visited

T = TypeVar("T")
Closing = Callable[[Body], Statement]


@dataclass
class _Scope:
    indexing: Indexing
    axes: frozenset[Axis | None] = frozenset()  # along which it moves
    is_sealed: bool = False
    is_program: bool = False  # so there is no loop to leave
    body: list[Statement] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)

    def holds(self, needs: set[Hashable]) -> bool:
        is_needed = any(each in self.axes or each in self.known for each in needs)
        return is_needed or self.is_sealed or self.is_program


class Scopes:
    def __init__(self) -> None:
        self._open = [_Scope(Indexing(), is_program=True)]

    @property
    def indexing(self) -> Indexing:
        return self._open[-1].indexing

    @property
    def body(self) -> Body:
        return tuple(self._open[-1].body)

    @property
    def is_sealed(self) -> bool:
        return any(scope.is_sealed for scope in self._open)

    def emit(self, statement: Statement) -> None:
        self._open[-1].body.append(statement)

    def find(self, key: Hashable) -> Any:
        """What was made for the key, if it can be seen from here."""
        return next((s.known[key] for s in self._visible() if key in s.known), None)

    def define(self, key: Hashable, made: T) -> T:
        self._open[-1].known[key] = made
        return made

    def once(self, key: Hashable, needs: Iterable[Hashable], make: Callable[[], T]) -> T:
        """Calls `make` as far out as it can be, unless it has been and that can be seen from here.

        It stays inside the loops along the axes among `needs`, and after the values among them.
        What it emits comes before the loops that it has left, which are still open.
        """
        if (known := self.find(key)) is not None:
            return known
        needs, left = set(needs), []
        while not self._open[-1].holds(needs):
            left.append(self._open.pop())
        made = self.define(key, make())
        self._open += reversed(left)
        return made

    def before_loops(self, axis: Axis, statement: Statement) -> None:
        """Emits it just outside the loops along the axis."""
        pairs = pairwise(self._open)
        next(outer for outer, inner in pairs if axis in inner.axes).body.append(statement)

    @contextmanager
    def inside(self, closing: Closing | None, is_sealed: bool = False) -> Iterator[None]:
        """Nothing is hoisted out of a sealed scope, and it sees nothing that was made before."""
        with self._scope(_Scope(self.indexing, is_sealed=is_sealed), closing):
            yield

    @contextmanager
    def guarded(self, closing: Closing, axes: Iterable[Axis]) -> Iterator[None]:
        """What moves along the axes stays inside."""
        with self._scope(_Scope(self.indexing, frozenset(axes)), closing):
            yield

    @contextmanager
    def loops(
        self, constraints: Sequence[Constraint], within: Sequence[Index] = ()
    ) -> Iterator[None]:
        """They leave out the pieces in which one of the indices is always negative."""
        with ExitStack() as stack:
            for constraint in self._idle_first(constraints):
                bounds = visited(constraint, self.indexing, within) if within else None
                stack.enter_context(self.loop(constraint, partial(Loop, bounds=bounds)))
            yield

    @contextmanager
    def loop(self, constraint: Constraint, kind: Callable[..., Loop] = Loop) -> Iterator[None]:
        indexing = self.indexing.within([constraint])
        level = indexing.levels(constraint.axis)[-1]
        groups = constraint.dot.groups if isinstance(constraint, Runs) else None
        closing = partial(kind, level=level) if level.counter != 0 else None
        axes, is_program = (
            frozenset([constraint.axis, groups]),
            isinstance(constraint, Grid | Whole),
        )
        with self._scope(_Scope(indexing, axes, is_program=is_program), closing):
            yield

    @contextmanager
    def _scope(self, scope: _Scope, closing: Closing | None) -> Iterator[None]:
        self._open.append(scope)
        yield
        self._open.pop()
        self._open[-1].body += [closing(tuple(scope.body))] if closing else scope.body

    def _visible(self) -> Iterator[_Scope]:
        for scope in reversed(self._open):
            yield scope
            if scope.is_sealed:
                return

    def _idle_first(self, constraints: Sequence[Constraint]) -> list[Constraint]:
        """An axis that takes one piece needs no loop, and should hold no value inside another's."""
        indexing = self.indexing.within(constraints)
        levels = (level for each in constraints for level in indexing.levels(each.axis))
        moving = {
            x.constraint.axis for x in levels if x.counter != 0 and x.constraint in constraints
        }
        return sorted(constraints, key=lambda c: c.axis in moving or c.axis.limit is not None)
