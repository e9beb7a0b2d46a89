"""Prints the loop IR as the body of one task."""

from collections.abc import Mapping
from contextlib import ExitStack

from lowering.ir import Dot, Scan, Stage
from lowering.ir.dtypes import NAMES
from lowering.loops import (
    Advance,
    Compute,
    Finish,
    Loop,
    LoopKernel,
    Multiply,
    Note,
    Resume,
    RunLoop,
    Section,
    Seed,
    Slots,
    Start,
    State,
    Suspend,
    Update,
    Var,
    When,
    Window,
)
from lowering.schedule import Block, Grid, Unrolled
from lowering.sizes import Size, ceil_div, product
from lowering.targets.cpu.accumulators import Accumulator, Reduction
from lowering.targets.cpu.product.printer import ProductPrinter
from lowering.targets.cpu.product.thin import ThinSweep
from lowering.targets.cpu.product.thin_sums import SumsAcross, SumsAlong
from lowering.targets.cpu.schedule import CpuSchedule
from lowering.targets.cpu.searches import SEARCHES, headers_for
from lowering.targets.cpu.staging import CpuSweep
from lowering.targets.cpu.streams import Interleaved
from lowering.targets.cpu.text import c_size


class Printer(ProductPrinter):
    def __init__(self, schedule: CpuSchedule, loops: LoopKernel) -> None:
        super().__init__(loops, schedule.held_as, schedule.products)
        self.keys: list[str] = []  # each says which tile a cached copy holds
        self._schedule = schedule
        self._accumulators: dict[Stage, Accumulator] = {}
        self._totals: dict[Seed, str] = {}
        self._slots: dict[Slots, str] = {}

    def locate_task(self, loops: LoopKernel) -> Size:
        """Declares where the task starts along each row axis. Returns the number of tasks."""
        counts = [ceil_div(level.span, level.constraint.size) for level in loops.grid]
        for number, level in enumerate(loops.grid):
            text, inner = "task", product(counts[number + 1 :])
            text += f" / ({c_size(inner)})" if inner != 1 else ""
            text += f" % ({c_size(counts[number])})" if number else ""
            text += f" * {level.constraint.size}" if level.constraint.size != 1 else ""
            self.code(f"const i64 {level.counter} = {text};")
        return product(counts)

    @property
    def headers(self) -> list[tuple[str, Mapping[str, object]]]:
        """That the body needs, each with the macros to define before it."""
        scans: list[tuple[str, dict[str, object]]] = [("scan.h", {})] if self.kernel.scans else []
        return [*self.includes, *scans, *headers_for(self._accumulators.values())]

    def note(self, note: Note) -> None:
        self.code(f"// {note.text}")

    def loop(self, loop: Loop) -> None:
        level = loop.level
        counter, span, size = level.counter, c_size(level.span), level.constraint.size
        if isinstance(level.constraint, Grid):
            return self.visit(loop.body)
        if isinstance(level.constraint, Unrolled):
            return self.unrolled(loop)
        is_vector = level.constraint.axis is self.lane and not isinstance(level.constraint, Block)
        if isinstance(level.constraint, Interleaved):
            lines = f"FOR_LANES_IN_STREAMS({counter}, {span}, {{", "});"
        elif is_vector and level.valid != size:
            assert size == self._schedule.costs.lanes, "only a single vector may be ragged"
            lines = f"FOR_LANES({counter}, {span}, {{", "});"
        else:
            step = f"{counter}++" if size == 1 else f"{counter} += {c_size(size)}"
            start, stop = c_size(loop.start), c_size(loop.stop)
            lines = f"for (i64 {counter} = {start}; {counter} < {stop}; {step}) {{", "}"
        with self.code.indented(*lines):
            self.visit(loop.body)
            for each in self._accumulators.values():
                if isinstance(each, SumsAlong) and level.constraint is each.sweep.stretches:
                    each.end_stretch()

    def compute(self, compute: Compute) -> None:
        if not (function := self._schedule.exponentials.get(compute.result.value)):
            return super().compute(compute)
        self.assign(compute.result, f"{function}({self.get(compute.operands[0])})")

    def when(self, when: When) -> None:
        assert isinstance(when.condition, Window)
        with self.code.indented(f"if (*({self.pointer(when.condition)})) {{", "}"):
            self.visit(when.body)

    def run_loop(self, loop: RunLoop) -> None:
        start, count, span = loop.level.counter, loop.level.valid, c_size(loop.level.span)
        assert isinstance(loop.choices, Window)
        choices = self.pointer(loop.choices)
        header = f"for (i64 {start} = 0, {count}; {start} < {span}; {start} += {count}) {{"
        with self.code.indented(header, "}"):
            self.code(f"const i64 {loop.choice} = ({choices})[{start}];")
            self.code(f"{count} = run_length({choices} + {start}, {span} - {start});")
            self.visit(loop.body)

    def section(self, section: Section) -> None:
        sweep = section.sweep
        assert isinstance(sweep, CpuSweep)
        lanes = [level for level in section.steps if level.constraint.axis is sweep.lane]
        self.lane, self.sweep = sweep.lane if lanes else None, sweep
        self.counts_lanes = any(level.counter != 0 for level in lanes)
        with ExitStack() as guard:
            if section.key is not None:
                self.keys.append(name := self.code.name("packed"))
                guard.enter_context(
                    self.code.indented(f"if ({name} != {c_size(section.key)}) {{", "}")
                )
                self.code(f"{name} = {c_size(section.key)};")
            self.visit(section.body)
        self.lane = None

    def seed(self, seed: Seed) -> None:
        self._totals[seed] = self._new_total(seed.scan)

    def advance(self, advance: Advance) -> None:
        scan = advance.result.value
        assert isinstance(scan, Scan)
        total = self._totals[advance.seed] if advance.seed else self._new_total(scan)
        step = f"{self._running(scan)}_{'along' if self.lane in scan.over else 'next'}"
        terms = self.get(advance.source, self.held_as(scan))
        self.assign(advance.result, f"{step}(&{total}, {terms})")

    def start(self, start: Start) -> None:
        state = start.state
        if isinstance(state.sweep, ThinSweep) or not isinstance(state.stage, Dot):
            self._accumulators[state.stage] = _kind_of(state)(state, self, self._schedule.costs)
            self._accumulators[state.stage].start(state)

    def resume(self, resume: Resume) -> None:
        accumulator, slot = self._accumulators[resume.state.stage], self._slot(resume.state)
        accumulator.name = slot
        if accumulator.is_small:
            accumulator.declare(slot)

    def suspend(self, suspend: Suspend) -> None:
        accumulator, slot = self._accumulators[suspend.state.stage], self._slot(suspend.state)
        if accumulator.name != slot:
            self.code(f"{slot} = {accumulator.name};")

    def update(self, update: Update) -> None:
        self._accumulators[update.state.stage].update(update)

    def multiply(self, multiply: Multiply) -> None:
        sums = self._accumulators.get(multiply.state.stage)
        if not isinstance(sums, SumsAlong):
            return super().multiply(multiply)
        assert isinstance(multiply.first, Var) and isinstance(multiply.second, Var)
        sums.add((multiply.first, multiply.second))

    def finish(self, finish: Finish) -> None:
        if finish.state.stage in self._accumulators:
            self._accumulators[finish.state.stage].finish(*finish.windows)

    def _running(self, scan: Scan) -> str:
        return f"running_{scan.op}_{NAMES[self.held_as(scan)]}"

    def _new_total(self, scan: Scan) -> str:
        kind, name = self._running(scan), self.code.name("total")
        self.code(f"{kind} {name} = {kind}_start();")
        return name

    def _slot(self, state: State) -> str:
        assert state.slots
        if state.slots not in self._slots:
            kind = self._accumulators[state.stage].type
            self._slots[state.slots] = self.reserve("states", kind, state.slots.count)
        return f"{self._slots[state.slots]}[{c_size(state.slot)}]"


def _kind_of(state: State) -> type[Accumulator]:
    assert isinstance(state.sweep, CpuSweep)
    if isinstance(state.sweep, ThinSweep):
        return SumsAcross if state.sweep.layout.is_across else SumsAlong
    return SEARCHES[state.sweep.method] if state.sweep.method else Reduction
