"""From a schedule to loops: opens each pass, and starts, updates and finishes its stages."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from lowering.ir import (
    Buffer,
    Carry,
    Cutoff,
    Dot,
    Index,
    Previous,
    Reduce,
    Result,
    Scatter,
    Stage,
    Store,
    TopK,
    Value,
    walk,
    without,
)
from lowering.loops.nodes import (
    Finish,
    LoopKernel,
    Move,
    Multiply,
    Note,
    Put,
    Recall,
    Resume,
    RunLoop,
    Section,
    Slots,
    Start,
    State,
    Survey,
    Suspend,
    Update,
    When,
    Write,
)
from lowering.loops.scopes import Scopes
from lowering.loops.values import Values
from lowering.loops.verifier import verify_loops
from lowering.schedule import (
    Constraint,
    Grid,
    Indexing,
    Pass,
    Place,
    Runs,
    Schedule,
    Sweep,
    Unrolled,
    Vector,
)
from lowering.schedule.placement import Member
from lowering.sizes import Size, as_python, ceil_div, contiguous_strides, floor_div, normal, product


def build_loops(schedule: Schedule) -> LoopKernel:
    builder, program = _Builder(schedule), Indexing(schedule.program)
    with builder.scopes.loops(schedule.program):
        for each in schedule.passes():
            builder.run(each)
    levels = (program.levels(c.axis)[-1] for c in schedule.program if isinstance(c, Grid))
    grid = tuple(level for level in levels if level.counter != 0)
    loops = LoopKernel(schedule.placement.kernel, grid, builder.scopes.body)
    verify_loops(loops)
    return loops


class _Builder:
    """A stage's state lives around its loops over the reduced axes, and no further out.

    If those are the innermost steps of its sweep, it starts and finishes inside the others.
    Otherwise it outlives the pass's tiles, and each step takes its own from a slot.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.scopes = Scopes()
        self._schedule = schedule
        self._placement = schedule.placement
        self._kernel = schedule.placement.kernel
        self._lasting: dict[Stage, State] = {}  # the states that outlive a tile
        self._outer: dict[Member, Indexing] = {}  # where each stage's pass began

    def run(self, each: Pass) -> Pass:
        self.scopes.emit(Note(self._describe(each.phase.members)))
        self._copy(each.copies)
        self._outer |= dict.fromkeys(each.phase.members, self.scopes.indexing)
        lasting = [sweep for sweep in each.sweeps if self._outlives_steps(sweep, each.tiles)]
        for sweep in lasting:
            self._start(sweep, each.tiles)
        for stage in each.surveyed:
            with self.scopes.inside(partial(Survey, state=self._lasting[stage])), self._tiles(each):
                self._update(self._lasting[stage], self._values(), is_survey=True)
        with self._tiles(each):
            for sweep in each.sweeps:
                self._sweep(sweep, sweep in lasting)
        for sweep in lasting:
            self._finish(sweep)
        return each

    @contextmanager
    def _tiles(self, each: Pass) -> Iterator[None]:
        """Inside the pass's loops, with the tile of each stage that feeds it made."""
        carry = each.phase.lone_carry
        with ExitStack() as stack:
            plain = [c for c in each.tiles if not isinstance(c, Runs)]
            stack.enter_context(self.scopes.loops(plain, carry.within if carry else ()))
            for runs in (c for c in each.tiles if isinstance(c, Runs)):
                stack.enter_context(self._runs(runs, each.sweeps[0]))
            if carry and carry.test:
                stack.enter_context(self._tested(carry.test, each))
            for feed in each.feeds:
                self._feed(feed)
            yield

    def _feed(self, feed: Pass) -> None:
        self.scopes.once(feed.phase, self._needs(feed.phase.members), partial(self.run, feed))

    def _tested(self, test: Stage, each: Pass) -> AbstractContextManager[None]:
        feed = next(feed for feed in each.feeds if test in feed.phase.members)
        self._feed(feed)
        values, places = self._values(), feed.sweeps[-1].results.get(test)
        condition = values.window(places[0]) if places else values[test]
        return self.scopes.guarded(partial(When, condition=condition), test.over)

    @contextmanager
    def _runs(self, runs: Runs, sweep: Sweep) -> Iterator[None]:
        assert runs.dot.choice and runs.dot.groups
        with self.scopes.inside(None, is_sealed=True):  # so that no run takes these for its own
            choices = self._values(sweep).operand(runs.dot.choice, sweep.steps is not None)
        choice = self.scopes.indexing.within([runs])[runs.dot.groups].start
        with self.scopes.loop(runs, partial(RunLoop, choices=choices, choice=choice)):
            yield

    def _copy(self, copies: Iterable[Sweep]) -> None:
        for copy in copies:
            copied = (value for _, value in copy.writes)
            self.scopes.once(copy, self._needs(copied), partial(self._sweep, copy))

    def _sweep(self, sweep: Sweep, is_lasting: bool = False) -> Sweep:
        self._copy(sweep.copies)
        values, steps = self._values(sweep), sweep.steps or ()
        depth = max((i + 1 for i, is_in in enumerate(_inside_state(sweep)) if not is_in), default=0)
        with self._section(sweep, sweep.steps), self.scopes.loops(steps[:depth]):
            states = [
                self._enter(stage, sweep, steps[depth:], is_lasting) for stage in _stages(sweep)
            ]
            with self.scopes.loops(steps[depth:]):
                for place, value in sweep.writes:
                    self._write(values, place, value, sweep.in_place)
                stores = [each for each in sweep.members if isinstance(each, Store)]
                if any(isinstance(each, Scatter) for each in stores[:-1]):
                    for store in stores:  # one may read what another is about to overwrite
                        values[store.value]
                for store in stores:
                    self._store(values, store)
                for state in states:
                    self._update(state, values)
            for state in states:
                if state.slots:
                    self.scopes.emit(Suspend(state))
                elif not is_lasting:
                    self._leave(state)
        return sweep

    @contextmanager
    def _section(self, sweep: Sweep, steps: Sequence[Vector] | None) -> Iterator[None]:
        if steps is None:
            yield
            return
        inner, key = self.scopes.indexing.within(steps), None
        if sweep.is_cached:
            key = self.scopes.indexing.access(Index.flat(sweep.writes[0][1].axes)).offset
        levels = tuple(inner.levels(step.axis)[-1] for step in steps)
        with self.scopes.inside(partial(Section, sweep=sweep, steps=levels, key=key), True):
            yield

    def _store(self, values: Values, store: Store) -> None:
        place = Place(store.buffer, store.index)
        if not isinstance(store, Scatter) or store.is_plain:
            return self._write(values, place, store.value)
        source, when = values[store.value], values[store.when] if store.when else None
        window = replace(values.window(place), mask=values.mask(store.axes))
        self.scopes.emit(Put(store, window, source, when))

    def _write(self, values: Values, place: Place, value: Value, in_place: bool = False) -> None:
        if in_place:
            self.scopes.emit(Move(values.window(place), values.in_place(value)))
            return
        lacked = (c.axis for c in self._schedule.program if c.axis not in place.index.axes)
        starts = (self.scopes.indexing[axis].start for axis in lacked)
        repeats = tuple(x for x in starts if x != 0) if isinstance(place.memory, Buffer) else ()
        source = values[value]
        self.scopes.emit(Write(values.window(place), source, repeats))

    def _outlives_steps(self, sweep: Sweep, tiles: Sequence[Constraint]) -> bool:
        stages = _stages(sweep)
        if not stages or sweep.steps is None or (isinstance(stages[0], Dot) and sweep.in_place):
            return bool(stages)
        indexing = self.scopes.indexing.within(tiles)
        is_cut = any(indexing[a].start != self.scopes.indexing[a].start for a in stages[0].over)
        reduces = _inside_state(sweep)
        return is_cut or reduces != sorted(reduces)

    def _start(self, sweep: Sweep, tiles: Sequence[Constraint]) -> None:
        for stage in _stages(sweep):
            state = self._new_state(stage, sweep, (*tiles, *(sweep.steps or ())))
            if sweep.steps is not None and not isinstance(stage, Dot):
                count = product(_slot_shape(_kept_steps(sweep), self.scopes.indexing))
                state = replace(state, slots=Slots(count))
            self._lasting[stage] = state
        with self._each_state(sweep) as states:
            for state in states:
                self.scopes.emit(Start(state))
                if state.slots:
                    self.scopes.emit(Suspend(state))

    def _finish(self, sweep: Sweep) -> None:
        with self._each_state(sweep) as states:
            for state in states:
                if state.slots:
                    self.scopes.emit(Resume(state))
                self._leave(state)

    @contextmanager
    def _each_state(self, sweep: Sweep) -> Iterator[list[State]]:
        """Inside loops over the slots, if the states have any."""
        states = [self._lasting[stage] for stage in _stages(sweep)]
        steps = _kept_steps(sweep) if states[0].slots else None
        with self._section(sweep, steps), self.scopes.loops(steps or ()):
            yield [self._in_slot(state) for state in states]

    def _in_slot(self, state: State) -> State:
        if not state.slots:
            return state
        outer, inner, steps = (
            self._outer[state.stage],
            self.scopes.indexing,
            _kept_steps(state.sweep),
        )
        numbers = (floor_div(inner[s.axis].start - outer[s.axis].start, s.size) for s in steps)
        strides = contiguous_strides(_slot_shape(steps, outer))
        return replace(state, slot=normal(sum(map(operator.mul, numbers, strides))))

    def _enter(
        self, stage: Stage, sweep: Sweep, steps: Sequence[Vector], is_lasting: bool
    ) -> State:
        if is_lasting:
            state = self._in_slot(self._lasting[stage])
            if state.slots:
                self.scopes.emit(Resume(state))
            return state
        self.scopes.emit(Start(state := self._new_state(stage, sweep, steps)))
        return state

    def _new_state(self, stage: Stage, sweep: Sweep, loops: Sequence[Constraint]) -> State:
        outer, inner = self.scopes.indexing, self.scopes.indexing.within(loops)
        is_carried = any(inner[axis].start != outer[axis].start for axis in stage.over)
        unit = self._schedule.matrix_units[stage] if isinstance(stage, Dot) else None
        piece = inner.along((*stage.axes, *stage.over))
        return State(stage, sweep, piece, is_carried, inner.of_product(unit) if unit else None)

    def _leave(self, state: State) -> None:
        values = self._values()
        if places := state.sweep.results.get(state.stage):
            self.scopes.emit(Finish(state, windows=tuple(map(values.window, places))))
            return
        results = tuple(map(values.variable, self._kernel.results_of(state.stage)))
        self.scopes.emit(Finish(state, results))
        for result in results:
            self.scopes.define(result.value, result)

    def _update(self, state: State, values: Values, is_survey: bool = False) -> None:
        stage = state.stage
        operand = partial(values.operand, in_place=state.sweep.in_place)
        if isinstance(stage, Dot):
            self.scopes.emit(self._multiply(stage, state, values))
        elif isinstance(stage, Carry):
            for each in walk(stage.updated, stop=lambda x: isinstance(x, Stage | Previous)):
                if isinstance(each, Previous):
                    result = self.scopes.define(each, values.variable(each))
                    self.scopes.emit(Recall(result, state, each.number))
            self.scopes.emit(Update(state, tuple(map(operand, stage.updated))))
        else:
            operands, padding = tuple(map(operand, stage.operands)), values.mask(stage.over)
            rows = values.mask(without(stage.operands[0].axes, stage.over))
            selects = isinstance(stage, TopK | Cutoff)
            positions = values.address(Index.flat(stage.over)) if selects else None
            self.scopes.emit(Update(state, operands, padding, rows, positions, is_survey))

    def _multiply(self, dot: Dot, state: State, values: Values) -> Multiply:
        indexing, outer = self.scopes.indexing, self._outer[dot]
        assert state.mapping
        factors = dot.factors if state.mapping.rows[0] in dot.left.axes else dot.factors[::-1]
        operand = partial(values.operand, in_place=state.sweep.in_place)
        first, second = (operand(factor) for factor in factors)
        masks = [() if values.is_zeroed(x) else values.mask(dot.over) for x in factors]
        sums = next(map(values.window, state.sweep.results.get(dot, ())), None)
        moved = (normal(indexing[axis].start - outer[axis].start) for axis in dot.over)
        resumes = tuple(each for each in moved if each != 0)
        return Multiply(state, first, second, (masks[0], masks[1]), sums, resumes)

    def _values(self, sweep: Sweep | None = None) -> Values:
        return Values(self.scopes, self._placement, sweep.reads if sweep else None)

    def _needs(self, values: Iterable[Value]) -> list[Hashable]:
        """The axes whose loops the values cannot leave, and the results that they come after."""
        roots = list(values)
        axes = [axis for value in roots for axis in (*value.axes, *self._placement.pieces(value))]
        return [*axes, *(each for each in walk(roots) if isinstance(each, Stage | Result))]

    def _describe(self, members: Iterable[Member]) -> str:
        parts = []
        for member in members:
            if isinstance(member, Store):
                parts.append(f"write {self._kernel.buffer_names[member.buffer]}")
            else:
                parts.append(f"{_title(member)} over {', '.join(a.name for a in member.over)}")
        return "; ".join(dict.fromkeys(parts))


def _title(stage: Stage) -> str:
    if isinstance(stage, TopK):
        return f"the {'largest' if stage.largest else 'smallest'} {as_python(stage.k)}"
    if isinstance(stage, Cutoff):
        return "a cutoff"
    if isinstance(stage, Reduce):
        return stage.reducer.name
    return "a product" if isinstance(stage, Dot) else "an online fold"


def _stages(sweep: Sweep) -> list[Stage]:
    return [member for member in sweep.members if isinstance(member, Stage)]


def _inside_state(sweep: Sweep) -> list[bool]:
    """For each step, whether one state serves all its turns."""
    reduced = {axis for stage in _stages(sweep) for axis in stage.over}
    return [step.axis in reduced or isinstance(step, Unrolled) for step in sweep.steps or ()]


def _kept_steps(sweep: Sweep) -> list[Vector]:
    """The widest last, so that slots which follow one another are used one after another."""
    kept = (step for step in sweep.steps or () if step.axis not in _stages(sweep)[0].over)
    return sorted(kept, key=lambda step: step.size)


def _slot_shape(steps: Iterable[Vector], outer: Indexing) -> list[Size]:
    return [ceil_div(outer.extent(step.axis), step.size) for step in steps]
