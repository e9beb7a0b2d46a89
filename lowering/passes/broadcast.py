"""Makes every broadcast a node, so that no emitter has to work one out."""

from dataclasses import replace

from lowering.ir import (
    Axes,
    Broadcast,
    Carry,
    Cutoff,
    Dot,
    Kernel,
    Map,
    Piece,
    Scan,
    Scatter,
    Stage,
    Store,
    Value,
    ordered,
    without,
)
from lowering.ir.rewrite import Rewriter
from lowering.sizes import symbols_in


def insert_broadcasts(kernel: Kernel) -> Kernel:
    """Give each operand the axes that its user needs. Running it again changes nothing.

    Each operand of a map is widened by itself, so the condition and the branches of a select are
    independent, and a scalar is just a value without axes. A stage needs only the axes that it
    runs over: the operands of a dot keep their own.
    """

    def widen(value: Value, axes: Axes) -> Value:
        missing = ordered(without(axes, value.axes))
        return rewrite.intern(Broadcast(value, missing)) if missing else value

    def change(_: Value, value: Value) -> Value:
        match value:
            case Broadcast(narrow):
                return narrow
            case Map():
                return value.map_parts(lambda operand: widen(operand, value.axes))
            case Carry(_, updated):
                return replace(value, updated=tuple(widen(x, updated[0].axes) for x in updated))
            case Cutoff(over, source, budget, weight):
                axes = value.axes + over
                operands = widen(source, axes), widen(budget, value.axes)
                return Cutoff(over, *operands, weight and widen(weight, axes), value.largest)
            case Stage(over) | Scan(over) | Piece(_, over):
                limits = symbols_in(axis.length for axis in over)  # a length can differ by part
                axes = over + tuple(row for row in kernel.rows if row.symbol in limits)
                if isinstance(value, Dot):
                    left, right = (widen(factor, axes) for factor in value.factors)
                    return replace(value, left=left, right=right)
                return value.map_parts(lambda operand: widen(operand, axes))
            case Scatter(when=Value() as when):
                new, when = (widen(each, value.axes) for each in (value.value, when))
                return replace(value, value=new, when=when)
            case Store():
                return replace(value, value=widen(value.value, value.axes))
        return value

    rewrite = Rewriter(change=change)
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def without_broadcasts(kernel: Kernel) -> Kernel:
    """For a pass that matches or makes values, and inserts the broadcasts again afterwards."""
    rewrite = Rewriter(change=lambda _, value: unbroadcast(value))
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))


def unbroadcast(value: Value) -> Value:
    return value.value if isinstance(value, Broadcast) else value
