"""Prints the loop IR as the body of one task."""

from contextlib import ExitStack

from lowering.ir import Axis, Dot, Stage
from lowering.loops import (
    Finish,
    Loop,
    LoopKernel,
    Move,
    Multiply,
    Note,
    Recall,
    Resume,
    RunLoop,
    Section,
    Slots,
    Start,
    State,
    Suspend,
    Update,
    Window,
)
from lowering.schedule import Grid
from lowering.sizes import Size, ceil_div, product
from lowering.targets.cpu.accumulators import Accumulator, OnlineFold, accumulator_for
from lowering.targets.cpu.expressions import ExpressionPrinter
from lowering.targets.cpu.product.plan import Form
from lowering.targets.cpu.schedule import CpuSchedule
from lowering.targets.cpu.staging import CpuSweep
from lowering.targets.cpu.text import c_size, element_name


class Printer(ExpressionPrinter):
    def __init__(self, schedule: CpuSchedule, loops: LoopKernel) -> None:
        super().__init__(loops, schedule.held_as)
        self.keys: list[str] = []  # each says which tile a cached copy holds
        self._schedule = schedule
        self._accumulators: dict[Stage, Accumulator] = {}
        self._slots: dict[Slots, str] = {}
        self._pairs_rows = False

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

    def note(self, note: Note) -> None:
        self.code(f"// {note.text}")

    def loop(self, loop: Loop) -> None:
        level = loop.level
        counter, span, size = level.counter, c_size(level.span), level.constraint.size
        if isinstance(level.constraint, Grid):
            return self.visit(loop.body)
        if level.constraint.axis is self.lane and level.valid != size:
            lines = f"FOR_LANES({counter}, {span}, {{", "});"
        else:
            step = f"{counter}++" if size == 1 else f"{counter} += {c_size(size)}"
            lines = f"for (i64 {counter} = 0; {counter} < {span}; {step}) {{", "}"
        with self.code.indented(*lines):
            self.visit(loop.body)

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
        self.lane, self._pairs_rows = sweep.lane if lanes else None, sweep.pairs_rows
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

    def move(self, move: Move) -> None:
        to, source = move.destination, move.source
        *_, inner, lane = to.address.spans
        if self._pairs_rows:
            sizes = (to.address.stride(inner), _valid(to, inner), _valid(to, lane))
            return self.code(f"pair_rows({self.pointer(to)}, {', '.join(map(c_size, sizes))});")
        sequences = source.address.access.sequences
        unit = next(a for a, each in sequences.items() if each.stride == 1 and each.size != 1)
        arguments = [self.pointer(to), c_size(to.address.stride(unit))]
        arguments += [self.pointer(source), c_size(source.address.stride(lane))]
        arguments += [c_size(_valid(to, lane)), c_size(_valid(to, unit))]
        self.code(f"transpose_{element_name(source.place.dtype)}({', '.join(arguments)});")

    def start(self, start: Start) -> None:
        state = start.state
        if not isinstance(state.stage, Dot):
            self._accumulators[state.stage] = accumulator_for(state, self, self._schedule.costs)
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

    def recall(self, recall: Recall) -> None:
        fold = self._accumulators[recall.state.stage]
        assert isinstance(fold, OnlineFold)
        self.assign(recall.result, fold.number(recall.number))

    def update(self, update: Update) -> None:
        self._accumulators[update.state.stage].update(update)

    def finish(self, finish: Finish) -> None:
        if not isinstance(finish.state.stage, Dot):
            self._accumulators[finish.state.stage].finish(*finish.windows)

    def multiply(self, multiply: Multiply) -> None:
        scalars, panel, sums = multiply.first, multiply.second, multiply.sums
        mapping, plan = multiply.state.mapping, self._schedule.product
        assert isinstance(scalars, Window) and isinstance(panel, Window)
        assert sums and mapping and plan
        (row,), (column,), (depth,) = mapping.rows, mapping.columns, mapping.depth
        is_thin = plan.form is Form.ALONG_DEPTH
        fields = {
            "sums": self.pointer(sums),
            "sums_stride": c_size(sums.address.stride(column if is_thin else row)),
            "scalars": self.pointer(scalars),
            "row_stride": c_size(scalars.address.stride(row)),
            **({} if is_thin else {"depth_stride": c_size(scalars.address.stride(depth))}),
            "panel": self.pointer(panel),
            "panel_stride": c_size(panel.address.stride(column if is_thin else depth)),
            "depth": c_size(product(_valid(panel, axis) for axis in multiply.state.stage.over)),
            **({"resumes": f"{c_size(sum(multiply.resumes))} > 0"} if multiply.resumes else {}),
        }
        block = (sequence.size for sequence in mapping.accumulator.values())
        shape = ", ".join(map(c_size, (_valid(sums, row), _valid(sums, column), *block)))
        with self.code.indented("multiply((product) {", f"}}, {shape});"):
            for name, text in fields.items():
                self.code(f".{name} = {text},")

    def _slot(self, state: State) -> str:
        assert state.slots
        if state.slots not in self._slots:
            kind = self._accumulators[state.stage].type
            self._slots[state.slots] = self.reserve("states", kind, state.slots.count)
        return f"{self._slots[state.slots]}[{c_size(state.slot)}]"


def _valid(window: Window, axis: Axis) -> Size:
    return window.address.spans[axis].sequence.valid
