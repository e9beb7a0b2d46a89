"""The loop IR as text, for tests and for people."""

from collections.abc import Iterable

from lowering.ir import Buffer, Cast, Const, InRange, Map, Scan, Stage
from lowering.ir.dtypes import NAMES
from lowering.loops.nodes import (
    Address,
    Advance,
    Compound,
    Compute,
    Count,
    Fetch,
    Finish,
    Loop,
    LoopKernel,
    Mask,
    Move,
    Multiply,
    Note,
    Pick,
    Put,
    Recall,
    Resume,
    RunLoop,
    Section,
    Seed,
    Span,
    Spread,
    Start,
    State,
    Survey,
    Suspend,
    Update,
    Var,
    When,
    Window,
    Write,
)
from lowering.loops.visitor import Visitor
from lowering.schedule import Grid
from lowering.schedule.indexing import Sequences
from lowering.sizes import as_python


def format_loops(loops: LoopKernel) -> str:
    printer = _Printer(loops)
    printer.visit(loops.body)
    return "\n".join(printer.lines)


class _Printer(Visitor):
    def __init__(self, loops: LoopKernel) -> None:
        self.lines: list[str] = []
        self._buffer_names = loops.kernel.buffer_names
        self._names: dict[Var, str] = {}
        self._states: dict[Stage, str] = {}
        self._totals: dict[Seed, str] = {}
        self._depth = 0

    def note(self, note: Note) -> None:
        self._line(f"# {note.text}")

    def loop(self, loop: Loop) -> None:
        level = loop.level
        word = "program" if isinstance(level.constraint, Grid) else "for"
        bounds = f"{as_python(loop.start)}:{as_python(loop.stop)}"
        self._block(f"{word} {level.counter} in {bounds}:{level.constraint.size}", loop)

    def when(self, when: When) -> None:
        self._block(f"if {self._operand(when.condition)}", when)

    def run_loop(self, loop: RunLoop) -> None:
        names = f"{loop.level.counter}, {loop.level.valid}, {loop.choice}"
        self._block(f"for {names} in runs({self._operand(loop.choices)})", loop)

    def section(self, section: Section) -> None:
        steps = (f"{x.constraint.axis.name} by {x.constraint.size}" for x in section.steps)
        cached = "" if section.key is None else f" unless it holds {as_python(section.key)}"
        self._block(f"sweep({', '.join(steps)}){cached}", section)

    def survey(self, survey: Survey) -> None:
        self._block(f"while {self._state(survey.state)} surveys", survey)

    def span(self, span: Span) -> None:
        self._line(f"{span.axis.name} = {span.sequence}")

    def compute(self, compute: Compute) -> None:
        operands = ", ".join(map(self._operand, compute.operands))
        match compute.result.value:
            case Const(number):
                text = repr(number)
            case InRange(_, size):
                text = f"in_range({operands}, {as_python(size)}){_where(compute.mask)}"
            case Cast():
                text = f"cast({operands})"
            case value:
                name = value.op if isinstance(value, Map) else type(value).__name__.lower()
                text = f"{name}({operands})"
        self._assign([compute.result], text)

    def spread(self, spread: Spread) -> None:
        along = ", ".join(axis.name for axis in spread.along)
        self._assign([spread.result], f"spread({self._operand(spread.source)}) along {along}")

    def count(self, count: Count) -> None:
        self._assign([count.result], self._address(count.address))

    def fetch(self, fetch: Fetch) -> None:
        zeroed = " else 0" if fetch.zeroed and fetch.window.mask else ""
        self._assign([fetch.result], self._operand(fetch.window) + zeroed)

    def pick(self, pick: Pick) -> None:
        self._assign([pick.result], f"{self._operand(pick.source)}[{self._address(pick.address)}]")

    def seed(self, seed: Seed) -> None:
        self._totals[seed] = f"total{len(self._totals)}"
        self._line(f"start {self._totals[seed]}")

    def advance(self, advance: Advance) -> None:
        scan, source = advance.result.value, self._operand(advance.source)
        assert isinstance(scan, Scan)
        carried = f" through {self._totals.get(advance.seed, '?')}" if advance.seed else ""
        self._assign([advance.result], f"scan({scan.op}, {source}){carried}")

    def write(self, write: Write) -> None:
        once = "".join(f" if {each} == 0" for each in write.repeats)
        self._line(f"{self._operand(write.window)} = {self._operand(write.source)}{once}")

    def put(self, put: Put) -> None:
        when = f" if {self._operand(put.when)}" if put.when else ""
        window, source = self._operand(put.window), self._operand(put.source)
        self._line(f"{window} {put.scatter.combine or ''}= {source}{when}")

    def move(self, move: Move) -> None:
        self._line(f"{self._operand(move.destination)} = {self._operand(move.source)}")

    def start(self, start: Start) -> None:
        self._line(f"start {self._state(start.state)}")

    def resume(self, resume: Resume) -> None:
        self._line(f"resume {self._state(resume.state)} from slot {as_python(resume.state.slot)}")

    def suspend(self, suspend: Suspend) -> None:
        self._line(f"leave {self._state(suspend.state)} in slot {as_python(suspend.state.slot)}")

    def recall(self, recall: Recall) -> None:
        self._assign([recall.result], f"{self._state(recall.state)}.{recall.number}")

    def update(self, update: Update) -> None:
        operands = ", ".join(map(self._operand, update.operands))
        at = f" at {self._address(update.positions)}" if update.positions else ""
        word = "show" if update.is_survey else "update"
        self._line(
            f"{word} {self._state(update.state)} with {operands}{at}{_where(update.padding)}"
        )

    def multiply(self, multiply: Multiply) -> None:
        assert multiply.state.mapping
        pairs = zip((multiply.first, multiply.second), multiply.masks, strict=True)
        factors = " x ".join(self._operand(x) + _where(mask) for x, mask in pairs)
        sums = self._operand(multiply.sums) if multiply.sums else self._state(multiply.state)
        self._line(f"{sums} += {factors}, by [{_shape(multiply.state.mapping.accumulator)}]")

    def finish(self, finish: Finish) -> None:
        text = f"finish {self._state(finish.state)}"
        if finish.results:
            self._assign(finish.results, text)
        else:
            self._line(f"{', '.join(map(self._operand, finish.windows))} = {text}")

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _block(self, header: str, statement: Compound) -> None:
        self._line(f"{header}:")
        self._depth += 1
        self.visit(statement.body)
        self._depth -= 1

    def _assign(self, results: Iterable[Var], text: str) -> None:
        declared = []
        for var in results:
            self._names[var] = f"%{len(self._names)}"
            kind = NAMES.get(var.dtype, var.dtype)  # a target's instructions may have others
            declared.append(f"{self._names[var]}: {kind}[{_shape(var.sequences)}]")
        self._line(f"{', '.join(declared)} = {text}")

    def _state(self, state: State) -> str:
        name = f"{type(state.stage).__name__.lower()}{len(self._states)}"
        return self._states.setdefault(state.stage, name)

    def _operand(self, operand: Var | Window) -> str:
        if isinstance(operand, Var):
            return self._names.get(operand, "%?")
        memory = operand.place.memory
        name = (
            self._buffer_names[memory.base or memory] if isinstance(memory, Buffer) else memory.name
        )
        return f"{name}[{self._address(operand.address)}]{_where(operand.mask)}"

    def _address(self, address: Address) -> str:
        terms = [(axis.name, address.stride(axis)) for axis in address.spans]
        terms += [(self._operand(var), stride) for var, stride in address.lookups.items()]
        texts = [name if step == 1 else f"{as_python(step)}*{name}" for name, step in terms]
        constant = address.access.constant
        return " + ".join(texts + ([as_python(constant)] if constant != 0 or not texts else []))


def _shape(sequences: Sequences) -> str:
    return ", ".join(f"{axis.name}={as_python(each.size)}" for axis, each in sequences.items())


def _where(mask: Mask) -> str:
    return f" where {', '.join(span.axis.name for span in mask)}" if mask else ""
