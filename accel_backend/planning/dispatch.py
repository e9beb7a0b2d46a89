"""Recognises rows that are sorted by expert, multiplied in groups and put back in their order.

No operator of that works row by row, and yet each row of the result depends on its own token alone.
"""

import operator
from typing import Any

from torch.fx import Node

from accel_backend.planning.alignment import RESHAPES, alignment
from accel_backend.planning.editing import reached
from accel_backend.torch_compat import aten
from lowering.patterns.registry import before
from lowering.rules import rule_for
from lowering.rules.products import grouped_product

Reads = dict[Node, int]  # operands with rows, and how many sorted rows each of theirs serves


def dispatch_of(unsort: Node) -> dict[Node, Reads]:
    """Each node from the sort up to `unsort`, if the same graph would serve any fewer tokens."""
    if unsort.target is not aten.index_copy.default:
        return {}
    given: Any = unsort.args
    _, dim, order, _ = given
    sort: Any = _picked_from(order, 1, aten.sort.default, aten.sort.stable)
    if dim != 0 or not sort or not _sorts_experts(sort):
        return {}
    inside = reached([sort], lambda x: () if x is unsort else (u for u in x.users if _is_used(u)))
    if not inside <= reached([unsort], lambda x: x.all_input_nodes) or given[0] not in inside:
        return {}
    dispatch = _Dispatch(sort, order, inside)
    found = {node: dispatch.reads(node, unsort) for node in inside}
    return {} if None in found.values() else {x: reads or {} for x, reads in found.items()}


class _Dispatch:
    def __init__(self, sort: Node, order: Node, inside: set[Node]) -> None:
        self._sort, self._order, self._inside = sort, order, inside
        tokens = {x: count for x in order.users if (count := _divisor(x))}
        self._places = {order: 1, **tokens}  # which would count differently among fewer rows
        self._offsets = {x for x in inside if self._ends_groups(x)}
        counts = (x.all_input_nodes[0] for x in self._offsets)
        self._special = {*self._places, *self._offsets, *counts}

    def reads(self, node: Node, unsort: Node) -> Reads | None:
        """Of what lies outside. None if the node might mix rows."""
        args: Any = node.args
        if node is self._sort:
            return {args[0]: 1}
        if node in self._special or node.target is operator.getitem:
            return {}
        if node is unsort:
            return {} if self._are_rows(args[0], args[3]) else None
        if rule_for(node.target) is grouped_product:
            is_plain = len(node.all_input_nodes) == 3 and args[1] not in self._inside
            is_grouped = not self._offsets.isdisjoint(node.all_input_nodes[2:])
            return {} if is_plain and is_grouped and self._are_rows(args[0]) else None
        if node.target is aten.index.Tensor and len(args[1]) == 1 and args[0] not in self._inside:
            (index,) = args[1]
            if index in self._places:
                return {args[0]: self._places[index]}
            return {} if self._are_rows(index) else None
        sources = self._inside.intersection(node.all_input_nodes)
        is_by_rows = alignment(node, 0) == dict.fromkeys(sources, 0)
        return {} if is_by_rows and self._are_rows(*sources) else None

    def _are_rows(self, *nodes: Node) -> bool:
        return all(node in self._inside and node not in self._special for node in nodes)

    def _ends_groups(self, node: Node) -> bool:
        """Whether it is the running count of each expert's rows."""
        counts: Any = node.args[0] if node.target is aten.cumsum.default else None
        if not counts or counts.target is not aten.histc.default or len(counts.args) != 4:
            return False
        experts, _, least, most = counts.args
        is_fixed = isinstance(most, int) and least == 0 < most
        sort = _picked_from(before(experts, aten._to_copy.default), 0, self._sort.target)
        return is_fixed and sort is self._sort


def _sorts_experts(sort: Node) -> bool:
    """A flat list, upwards, of numbers that a topk found: a histogram from 0 then misses none."""
    experts: Any = sort.args[0]
    is_upwards = not (any(sort.args[2:]) or sort.kwargs.get("descending"))
    is_chosen = _picked_from(before(experts, *RESHAPES), 1, aten.topk.default)
    return bool(is_upwards and is_chosen and experts.meta["val"].ndim == 1)


def _picked_from(node: Any, result: int, *ops: Any) -> Node | None:
    is_picked = node.target is operator.getitem and node.args[1] == result
    return node.args[0] if is_picked and node.args[0].target in ops else None


def _divisor(node: Node) -> int:
    is_floor = node.target is aten.floor_divide.default or (
        node.target is aten.div.Tensor_mode and node.kwargs["rounding_mode"]
    )
    return max(count, 0) if is_floor and isinstance(count := node.args[1], int) else 0


def _is_used(node: Node) -> bool:
    return bool(node.users) or node.target is not operator.getitem
