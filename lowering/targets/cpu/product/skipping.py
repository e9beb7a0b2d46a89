"""Rows of a product that a select throws away, as a search's filter does, are not multiplied."""

from dataclasses import dataclass

from lowering.ir import (
    Axis,
    Broadcast,
    Cast,
    Dot,
    Kernel,
    Map,
    Stage,
    Value,
    scans_used,
    walk,
    without,
)
from lowering.passes.broadcast import unbroadcast


@dataclass(frozen=True)
class RowFilter:
    condition: Value
    kept: bool  # what it is for the rows that count


def row_filter(kernel: Kernel, dot: Dot, rows: Axis, columns: Axis) -> RowFilter | None:
    """The one condition on the rows that stands between the product and all that reads it."""
    batch = set(without(kernel.rows, [columns]))  # of which a task has one place
    raw: set[Value] = {dot}
    filters: set[RowFilter] = set()
    for value in (x for x in kernel.values if not raw.isdisjoint(x.operands)):
        if not isinstance(value, Map | Cast | Broadcast):
            return None
        if (found := _filter_in(value, raw)) and _is_of_rows(found.condition, rows, batch):
            filters.add(found)
        else:
            raw.add(value)
    return filters.pop() if len(filters) == 1 else None


def _filter_in(value: Value, raw: set[Value]) -> RowFilter | None:
    match value:
        case Map("where", (condition, chosen, other)) if (chosen in raw) != (other in raw):
            return RowFilter(unbroadcast(condition), chosen in raw)
    return None


def _is_of_rows(condition: Value, rows: Axis, batch: set[Axis]) -> bool:
    is_early = not (scans_used([condition]) or any(isinstance(x, Stage) for x in walk([condition])))
    return is_early and rows in condition.axes and set(condition.axes) <= {rows, *batch}
