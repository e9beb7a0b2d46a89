"""Makes every broadcast a node, so that no emitter has to work one out."""

from dataclasses import replace

from lowering.ir import Axes, Broadcast, Kernel, Map, Stage, Store, Value, ordered, without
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
            case Stage(over):
                limits = symbols_in(axis.length for axis in over)  # a length can differ by part
                parts = tuple(row for row in kernel.rows if row.symbol in limits)
                return value.map_parts(lambda operand: widen(operand, over + parts))
            case Store():
                return replace(value, value=widen(value.value, value.axes))
        return value

    rewrite = Rewriter(change=change)
    return replace(kernel, stores=tuple(map(rewrite, kernel.stores)))
