"""Small tools for editing a traced graph, whose nodes have fake tensors as their `val`."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import networkx as nx
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accel_backend.torch_compat import must_run_in_order, traced_range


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
        given, named = map_arg((args, kwargs), lambda node: node.meta["val"])
        with self._mode:
            result = op(*given, **named)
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
