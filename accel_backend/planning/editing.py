"""Small tools for editing a traced graph, whose nodes have fake tensors as their `val`."""

import operator
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import networkx as nx
import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accel_backend.torch_compat import aten, expression, must_run_in_order, traced_range
from lowering.cached import cached_property


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def example(size: Any) -> int:
    return size if isinstance(size, int) else traced_range(size)[0]


def bytes_of(node: Node) -> int:
    x = node.meta.get("val")
    return example(x.numel()) * x.itemsize if isinstance(x, torch.Tensor) else 0


def reached(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


class Editor:
    """Adds nodes that count as coming from the same line as `model`, and sorts them into place."""

    def __init__(self, model: Node) -> None:
        self._model = model
        self._graph: Graph = model.graph
        self._added: list[Node] = []
        self._mode = model.all_input_nodes[0].meta["val"].fake_mode

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Arithmetic on numbers alone is done at once."""
        result = self._traced(op, args, kwargs)
        if isinstance(result, int):
            return result
        with self._graph.inserting_before(self._model):
            node = self._graph.call_function(op, args, kwargs)
        self._added.append(node)
        node.meta = {"val": result, "stack_trace": self._model.meta.get("stack_trace")}
        return node

    def copy(self, original: Node, args: Any, kwargs: Any) -> Node:
        node = self(original.target, *args, **kwargs)
        node.meta["stack_trace"] = original.meta.get("stack_trace")
        return node

    def contiguous(self, x: Node) -> Node:
        is_so = x.meta["val"].is_contiguous()
        return x if is_so else self(aten.clone.default, x, memory_format=torch.contiguous_format)

    def reshape(self, x: Node, shape: list[Any]) -> Node:
        return self(aten.view.default, self.contiguous(x), shape)

    def has_size(self, size: sympy.Expr) -> bool:
        is_sum = size.is_Add or size.is_Mul or (size.is_Pow and size.exp.is_positive)
        is_made = is_sum and all(map(self.has_size, size.args))
        return bool(size.is_Integer or size in self._sizes or is_made)

    def size(self, size: Any) -> Any:
        """The number or the node for an expression of sizes."""
        if isinstance(size, int) or size.is_Integer or size in self._sizes:
            return self._sizes.get(size) or int(size)
        parts = (size.base, size / size.base) if size.is_Pow else size.as_two_terms()
        return self(operator.add if size.is_Add else operator.mul, *map(self.size, parts))

    def retrace(self, node: Node) -> None:
        """After the layout of an operand has changed."""
        node.meta["val"] = self._traced(node.target, node.args, node.kwargs)

    def _traced(self, op: Any, args: Any, kwargs: Any) -> Any:
        given, named = map_arg((args, kwargs), lambda node: node.meta["val"])
        with self._mode:
            return op(*given, **named)

    @cached_property
    def _sizes(self) -> dict[Any, Node]:
        """The first node that has each dynamic size."""
        later = reached([self._model], lambda node: node.users)
        sizes = ((x.meta.get("val"), x) for x in reversed(self._graph.nodes) if x not in later)
        return {expression(size): node for size, node in sizes if isinstance(size, torch.SymInt)}

    def finish(self, replaced: Iterable[Node], keeps_order: bool = False) -> None:
        """Erases those of the replaced that have no users. The new nodes may keep their order."""
        graph, gone = self._graph, set(replaced)
        for node in reversed(graph.nodes):
            if node in gone and not node.users:
                graph.erase_node(node)
        places = {node: place for place, node in enumerate(graph.nodes)}
        order = nx.DiGraph(pairwise(filter(must_run_in_order, graph.nodes)))
        order.add_edges_from(pairwise(self._added if keeps_order else ()))
        order.add_nodes_from(graph.nodes)
        order.add_edges_from((source, node) for node in places for source in node.all_input_nodes)
        output = graph.output_node()
        for node in nx.lexicographical_topological_sort(order, key=places.__getitem__):
            if node is not output:
                output.prepend(node)
