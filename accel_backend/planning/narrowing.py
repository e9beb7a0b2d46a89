"""Computes only what a slice keeps, as when a model's head reads one token of its last layer."""

import math
import operator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import sympy
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accel_backend.planning.alignment import PRODUCTS, REGROUPING, SHAPE_ARGUMENTS, alignment
from accel_backend.planning.dispatch import Reads, dispatch_of
from accel_backend.planning.editing import Editor, example, is_tensor, reached, shape_of
from accel_backend.torch_compat import aten, depends_on_data, expression, is_view, mutates
from lowering.rules import rule_for
from lowering.rules.products import grouped_product

_PICKS = (aten.slice.Tensor, aten.select.int)


@dataclass(frozen=True)
class _Cut:
    """The dimension `dim`, seen as [-1, the picked dimension, `inner`]."""

    dim: int
    inner: sympy.Expr = sympy.S.One


def narrow_to_slices(graph: Graph) -> None:
    if any(map(mutates, graph.nodes)):
        return
    for pick in reversed([node for node in graph.nodes if node.target in _PICKS]):
        if pick.users and _keeps_little(pick) and _may_lie_anywhere(pick):
            narrowing = _Narrowing(pick)
            if any(map(_is_product, narrowing.operands)):
                narrowing.apply()


def _is_product(node: Node) -> bool:
    return node.target in PRODUCTS or rule_for(node.target) is grouped_product


def _keeps_little(pick: Node) -> bool:
    source = pick.all_input_nodes[0]
    is_fixed = all(isinstance(each, int | None) for each in pick.args[1:]) and not pick.kwargs
    if not (is_tensor(source) and is_fixed):
        return False
    kept, whole = (node.meta["val"].numel() for node in (pick, source))
    return not depends_on_data(whole) and 0 < 2 * example(kept) <= example(whole)


def _may_lie_anywhere(pick: Node) -> bool:
    """Whether nothing can see that the pick is no longer a view of a larger tensor."""
    after = reached([pick], lambda node: node.users if is_view(node) else ())
    is_in_order = pick.all_input_nodes[0].meta["val"].is_contiguous()
    return is_in_order and all(x.target is operator.getitem or rule_for(x.target) for x in after)


class _Narrowing:
    """The nodes before a pick that nothing else needs, and what each reads of its operands."""

    def __init__(self, pick: Node) -> None:
        self._pick, self._source = pick, pick.all_input_nodes[0]
        given: Any = pick.args
        self._dim = (given[1] if given[1:] else 0) % len(shape_of(self._source))
        self._size = expression(shape_of(self._source)[self._dim])
        self._cuts: dict[Node, _Cut] = {}
        self.operands: dict[Node, dict[Node, _Cut]] = {pick: {self._source: _Cut(self._dim)}}
        pending = {self._source}
        while pending:
            pending.remove(node := max(pending))  # after all of its users
            users = (x for x in node.users if x.users or x.target is not operator.getitem)
            wanted = {self.operands.get(user, {}).get(node) for user in users}
            if node not in self._cuts and len(wanted) == 1 and (cut := wanted.pop()):
                for each, read in self._read_for(node, cut).items():
                    self._cuts[each], self.operands[each] = cut, read
                    pending.update(read)
        for node in [x for x in self._cuts if x.target is operator.getitem]:
            if node.args[0] not in self._cuts:  # only tensors can be sliced
                del self._cuts[node], self.operands[node]

    def _read_for(self, node: Node, cut: _Cut) -> dict[Node, dict[Node, _Cut]]:
        """What the node reads if it can be cut, and so for any others that are cut with it."""
        if cut.dim == 0 and (dispatch := dispatch_of(node)):
            return self._dispatched(dispatch, cut)
        if node.target is operator.getitem:
            read = dict.fromkeys(node.all_input_nodes, cut)
        elif node.target in REGROUPING:
            read = self._regrouped(node, cut)
        elif node.target in SHAPE_ARGUMENTS and node.target is not aten.expand.default:
            read = {}
        else:
            dims = alignment(node, cut.dim) or {}
            read = {x: replace(cut, dim=dim) for x, dim in dims.items()}
        return {node: read} if read else {}

    def _dispatched(self, dispatch: dict[Node, Reads], cut: _Cut) -> dict[Node, dict[Node, _Cut]]:
        rows = expression(shape_of(max(dispatch))[0])
        for source, count in (each for reads in dispatch.values() for each in reads.items()):
            if count * expression(shape_of(source)[0]) != rows or cut.inner % count != 0:
                return {}
        return {
            node: {x: _Cut(0, cut.inner // count) for x, count in reads.items()}
            for node, reads in dispatch.items()
        }

    def _regrouped(self, node: Node, cut: _Cut) -> dict[Node, _Cut]:
        """The picked dimension has to lie within one dimension of the source."""
        source = node.all_input_nodes[0]
        after = cut.inner * math.prod(map(expression, shape_of(node)[cut.dim + 1 :]))
        sizes = [*map(expression, shape_of(source))]
        for dim, size in enumerate(sizes):
            inner = after / math.prod(sizes[dim + 1 :])
            if inner.is_integer and (size / (inner * self._size)).is_integer:
                return {source: _Cut(dim, inner)}
        return {}

    def apply(self) -> None:
        pick, edit = self._pick, Editor(self._pick)
        tensors = filter(is_tensor, (x for read in self.operands.values() for x in read))
        if not all(edit.has_size(expression(size)) for x in tensors for size in shape_of(x)):
            return
        made: dict[Node, Node] = {}
        sliced = cache(partial(self._sliced, edit))
        for node in sorted(self._cuts):
            cuts = self.operands[node]
            read = {
                x: made.get(x) or (sliced(x, cuts[x]) if x in cuts else x)
                for x in node.all_input_nodes
            }
            made[node] = _copied(edit, node, self._cuts[node].dim, read)
        result = edit.contiguous(made[self._source])
        if pick.target is aten.select.int:
            result = edit(aten.select.int, result, self._dim, 0)
        views = reached([pick], lambda node: filter(is_view, node.users)) - {pick}
        pick.replace_all_uses_with(result)
        for view in sorted(views):
            edit.retrace(view)
        unused = (user for node in self._cuts for user in node.users if not user.users)
        edit.finish([*self.operands, *unused])

    def _sliced(self, edit: Editor, node: Node, cut: _Cut) -> Node:
        bounds: Any = self._pick.args[2:]
        if self._pick.target is aten.select.int:
            bounds = bounds[0], bounds[0] + 1 or None
        shape = [*map(expression, shape_of(node))]
        if shape[cut.dim] == self._size:
            return edit(aten.slice.Tensor, node, cut.dim, *bounds)
        before, after = (
            [*map(edit.size, part)] for part in (shape[: cut.dim], shape[cut.dim + 1 :])
        )
        within = -1, edit.size(self._size), edit.size(cut.inner)
        apart = edit(aten.view.default, node, [*before, *within, *after])
        kept = edit(aten.slice.Tensor, apart, cut.dim + 1, *bounds)
        return edit.reshape(kept, [*before, -1, *after])


def _copied(edit: Editor, node: Node, dim: int, read: dict[Node, Node]) -> Node:
    args, kwargs = map_arg((node.args, node.kwargs), read.__getitem__)
    if node.target not in (*REGROUPING, aten.expand.default):
        return edit.copy(node, args, kwargs)
    shape = [-1 if d == dim else edit.size(expression(n)) for d, n in enumerate(shape_of(node))]
    if node.target is aten.expand.default:
        return edit.copy(node, (args[0], shape), kwargs)
    return edit.reshape(read[node.all_input_nodes[0]], shape)
