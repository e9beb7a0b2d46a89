"""The table from ATen operators to their patterns."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from torch.fx import Node

from lowering.ir import Tensor
from lowering.rules import Builder, Operand
from lowering.rules.products import add_bias
from lowering.rules.registry import Rule, aten

PATTERNS: dict[Any, list[Rule]] = {}
RESHAPING = (aten.view.default, aten._unsafe_view.default)


@dataclass(frozen=True)
class Match:
    node: Node
    lowered: Callable[[Any], Any]  # another node's argument, as a rule would get it
    # Declares that only one end of each result is made: its dimension and length, whether it is the
    # front, and for each result whether zeros fill the rest.
    cut_short: Callable[[int, Any, bool, tuple[bool, ...]], None]
    node_of: Callable[[Tensor], Node]  # that made the tensor
    # Asks to work round the stage of a tensor. That pays only if nothing else needs the stage, so
    # if something turns out to, the graph is translated again and the answer is no.
    bypasses: Callable[[Tensor], bool]

    def users_of(self, result: int) -> list[Node]:
        picks = (user for user in self.node.users if user.target is operator.getitem)
        return [user for pick in picks if pick.args[1] == result for user in pick.users]


def before(node: Any, *ops: Any) -> Any:
    """What a chain of these operators starts from."""
    while isinstance(node, Node) and node.target in ops:
        node = node.args[0]
    return node


def pattern(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops:
            PATTERNS.setdefault(op, []).append(function)
        return function

    return register


def product_pattern(function: Rule) -> Rule:
    """A pattern for `mm`, which then serves `addmm` too."""

    @pattern(aten.addmm.default)
    @wraps(function)
    def with_bias(
        b: Builder, match: Match, bias: Operand, left: Operand, right: Operand, **scales: Any
    ) -> Any:
        total = function(b, match, left, right)
        return total and add_bias(b, total, bias, left, **scales)

    return pattern(aten.mm.default)(function)
