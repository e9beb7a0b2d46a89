"""Spellings that span several operators, rewritten to the form that fuses best.

A pattern is tried before its operator's rule. It gets the builder, a `Match` to look at the
operators around, and the rule's arguments. It returns what the rule would, or None to pass.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import Node

from lowering.rules import Builder, Operand
from lowering.rules.reductions import amax, amin
from lowering.rules.registry import Rule, aten
from lowering.rules.selection import best
from lowering.rules.views import flip
from lowering.sizes import Size

PATTERNS: dict[Any, list[Rule]] = defaultdict(list)


@dataclass(frozen=True)
class Match:
    node: Node
    lowered: Callable[[Any], Any]  # another node's argument, as a rule would get it

    def users_of(self, result: int) -> list[Node]:
        picks = (user for user in self.node.users if user.target is operator.getitem)
        return [user for pick in picks if pick.args[1] == result for user in pick.users]


def pattern(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops:
            PATTERNS[op].append(function)
        return function

    return register


def _values_alone(reduction: Rule, b: Builder, match: Match, *args: Any, **options: Any) -> Any:
    """`max(dim).values` needs no positions."""
    return None if match.users_of(1) else (reduction(b, *args, **options), None)


pattern(aten.max.dim)(partial(_values_alone, amax))
pattern(aten.min.dim)(partial(_values_alone, amin))


@pattern(aten.sort.default, aten.sort.stable)
def end_of_sort(
    b: Builder,
    match: Match,
    x: Operand,
    dim: int = -1,
    descending: bool = False,
    stable: bool | None = None,
) -> Any:
    """A sort of which only one end is used is a topk.

    The results are that end alone. The slices after them count from it, so they need no change.
    """
    if x.ndim == 0:
        return None
    dim = x.dim(dim)
    reaches: list[Size] = [
        _reach(b, match, user, x, dim) for user in match.users_of(0) + match.users_of(1)
    ]
    if None in reaches or len({b.sizes.hint(reach) > 0 for reach in reaches}) != 1:
        return None
    from_front = b.sizes.hint(reaches[0]) > 0
    counts = [reach if from_front else -reach for reach in reaches]
    k = max(counts, key=b.sizes.hint)
    if not all(b.sizes.at_most(count, k) for count in counts):
        return None
    if from_front:
        return best(b, x, k, dim, descending)
    if not match.users_of(1):
        return flip(b, best(b, x, k, dim, not descending)[0], [dim]), None
    # At the back of a stable sort, ties go to the highest position.
    values, positions = best(b, flip(b, x, [dim]), k, dim, not descending)
    return flip(b, values, [dim]), flip(b, -positions + (x.shape[dim] - 1), [dim])


def _reach(b: Builder, match: Match, user: Node, x: Operand, dim: int) -> Size | None:
    """How many of the first elements along `dim` a view uses, or minus how many of the last."""
    if user.target not in (aten.select.int, aten.slice.Tensor):
        return None
    along, start, end = (*match.lowered(user.args[1:]), None, None, None)[:3]
    if x.dim(along or 0) != dim:
        return None
    start = start or 0
    if not b.sizes.at_most(0, start):
        is_from_back = end is None or b.sizes.at_most(end, -1) or b.sizes.at_most(x.shape[dim], end)
        return start if is_from_back else None
    end = start + 1 if user.target is aten.select.int else end
    return end if end is not None and b.sizes.at_most(1, end) else None
