"""The invariants that all loops keep, and that printers may rely on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from lowering.ir import Carry, Scan, Stage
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
    Move,
    Multiply,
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
    Statement,
    Suspend,
    Update,
    Var,
    Window,
    Write,
    statements,
)
from lowering.loops.printer import format_loops
from lowering.schedule import Array, Grid, Level
from lowering.sizes import Size, symbols_in


class InvalidLoops(AssertionError):
    """The builder, or an arrangement, has a bug."""


def verify_loops(loops: LoopKernel) -> None:
    """Raise `InvalidLoops` at the first fault."""
    scope = _Scope(counters=set(loops.kernel.symbols))
    for fault in (*_faults(loops.body, scope), *_missing_stores(loops)):
        raise InvalidLoops(f"{fault}\n{format_loops(loops)}")


@dataclass
class _Scope:
    counters: set[Size]
    visible: set[Var | Span] = field(default_factory=set)
    # For each seed, the loops that have opened since.
    seeded: dict[Seed, tuple[Level, ...]] = field(default_factory=dict)
    # These two are in memory, and outlast the scope that sets them.
    started: set[Stage] = field(default_factory=set)
    filled: set[Array] = field(default_factory=set)


def _faults(body: Iterable[Statement], scope: _Scope) -> Iterator[str]:
    for statement in body:
        found = (*_scope_faults(statement, scope), *_shape_faults(statement))
        for fault in (*found, *_order_faults(statement, scope)):
            yield f"a {type(statement).__name__} {fault}"
        if isinstance(statement, Compound):
            yield from _faults(statement.body, _inside(statement, scope))
        elif isinstance(statement, Span):
            scope.visible.add(statement)
        elif isinstance(statement, Seed):
            scope.seeded[statement] = ()
        elif isinstance(statement, Finish):
            scope.visible.update(statement.results)
        elif isinstance(statement, Compute | Spread | Count | Fetch | Pick | Recall | Advance):
            scope.visible.add(statement.result)


def _inside(statement: Compound, scope: _Scope) -> _Scope:
    counters, seeded = set(scope.counters), dict(scope.seeded)
    if isinstance(statement, Loop):
        counters.add(statement.level.counter)
        seeded = {seed: (*levels, statement.level) for seed, levels in seeded.items()}
    if isinstance(statement, RunLoop):
        counters |= {statement.level.valid, statement.choice}
    visible = set() if isinstance(statement, Section) else set(scope.visible)
    return replace(scope, counters=counters, visible=visible, seeded=seeded)


def _scope_faults(statement: Statement, scope: _Scope) -> Iterator[str]:
    spans = [span for address in statement.addresses for span in address.spans.values()]
    if not scope.visible.issuperset((*statement.inputs, *spans)):
        yield "reads what is not set here"
    sizes = [address.access.offset for address in statement.addresses]
    if isinstance(statement, Span):
        sizes += [statement.sequence.start, statement.sequence.valid]
    if isinstance(statement, Loop):
        sizes += [statement.start, statement.stop]
    if not symbols_in(sizes) <= scope.counters:
        yield "stands outside a loop that it depends on"
    if isinstance(statement, Loop) and statement.level.counter in scope.counters:
        yield "runs inside another with its counter"


def _shape_faults(statement: Statement) -> Iterator[str]:
    match statement:
        case Compute(result, operands) if any(_shape(x) != _shape(result) for x in operands):
            yield "has an operand that is not spread to its shape"
        case Spread(result, source, along) if set(result.axes) != {*source.axes, *along}:
            yield "does not add the axes that it names"
        case Write(window, source) if set(source.axes) != _covered(window.address):
            yield "has a source that is not spread to its window"
        case Update(state, operands) if not isinstance(state.stage, Carry):
            if isinstance(x := operands[0], Var) and not set(state.stage.over) <= set(x.axes):
                yield "has an operand that lacks an axis which is reduced"
    for window in statement.windows_used:
        ragged = {span for span in window.address.spans.values() if span.sequence.is_ragged}
        if not ragged <= set(window.mask):
            yield "touches positions that may not exist"


def _order_faults(statement: Statement, scope: _Scope) -> Iterator[str]:
    match statement:
        case Start(state):
            scope.started.add(state.stage)
        case Advance(Var(Scan(over)), _, Seed() as seed):
            cuts = [level.constraint for level in scope.seeded.get(seed, ())]
            if not cuts or any(isinstance(x, Grid) or x.axis not in over for x in cuts):
                yield "does not meet its pieces one after another"
        case Update() | Multiply() | Resume() | Suspend() | Recall() | Finish():
            if statement.state.stage not in scope.started:
                yield "comes before its state has started"
    written = _written(statement)
    for window in (each for each in statement.windows_used if each not in written):
        if isinstance(memory := window.place.memory, Array) and memory not in scope.filled:
            yield f"reads {memory.name} before it is filled"
    scope.filled.update(m for each in written if isinstance(m := each.place.memory, Array))


def _written(statement: Statement) -> tuple[Window, ...]:
    match statement:
        case Write(window) | Put(_, window) | Move(window) | Multiply(sums=Window() as window):
            return (window,)
    return statement.windows if isinstance(statement, Finish) else ()


def _missing_stores(loops: LoopKernel) -> Iterator[str]:
    written = {each.place.memory for x in statements(loops.body) for each in _written(x)}
    for buffer in (each for each in loops.kernel.outputs if each not in written):
        yield f"nothing writes {loops.kernel.buffer_names[buffer]}"


def _shape(var: Var) -> dict[object, Size]:
    return {axis: sequence.size for axis, sequence in var.sequences.items()}


def _covered(address: Address) -> set[object]:
    return {*address.spans, *(axis for var in address.lookups for axis in var.axes)}
