"""A number that tracing wrapped in a tensor, as it does for `x[mask] = 0.0`."""

from typing import Any

from lowering.patterns.registry import Match, pattern
from lowering.rules import Builder, Operand
from lowering.rules.registry import aten


@pattern(aten.lift_fresh_copy.default)
def literal(b: Builder, match: Match, x: Operand) -> Operand | None:
    source: Any = match.node.args[0]
    if x.ndim or source.op != "get_attr":
        return None
    return b.scalar(source.meta["operation"].args[0].item(), x.dtype)
