"""A topk whose k is read from a tensor moves to a subgraph, to which k is a size like any other."""

import operator
from collections.abc import Iterator
from itertools import takewhile

import torch
from torch.fx import Graph, GraphModule, Node

from accel_backend.torch_compat import (
    aten,
    depends_on_data,
    finds_sizes,
    must_run_in_order,
    mutates,
)
from accel_backend.torch_compat.control_flow import CALL


def defer_selections(module: GraphModule) -> None:
    """Each such topk takes along the pure work around it, so that this still fuses."""
    while topk := next(filter(_waits_for_k, module.graph.nodes), None):
        _move_to_subgraph(module, _around(topk))


def _waits_for_k(node: Node) -> bool:
    k = node.args[1] if node.target is aten.topk.default else None
    return isinstance(k, Node) and k.op != "placeholder" and depends_on_data(k.meta["val"])


def _around(topk: Node) -> list[Node]:
    """In order: what only feeds it and what follows from it, as far as no write comes between."""
    nodes = list(topk.graph.nodes)
    place, moved = nodes.index(topk), {topk}
    for node in takewhile(lambda node: not mutates(node), nodes[place + 1 :]):
        if not moved.isdisjoint(node.all_input_nodes):
            if not _is_movable(node):
                break
            moved.add(node)
    last = nodes.index(max(moved))
    for node in takewhile(lambda node: not mutates(node), reversed(nodes[:last])):
        is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
        is_own = is_tensor and node.target is not operator.getitem and _is_movable(node)
        if is_own and node.users and moved.issuperset(node.users):
            moved.add(node)
    return sorted(moved)


def _is_movable(node: Node) -> bool:
    is_plain = node.op == "call_function" and not (must_run_in_order(node) or finds_sizes(node))
    return is_plain and all(each.op != "get_attr" for each in node.all_input_nodes)


def _move_to_subgraph(module: GraphModule, moved: list[Node]) -> None:
    inner, graph = Graph(), module.graph
    given = list(dict.fromkeys(_inputs_of(moved)))
    results = [node for node in moved if not set(moved).issuperset(node.users)]
    copies: dict[Node, Node] = {}
    for node in given:
        copies[node] = inner.placeholder(node.name)
        copies[node].meta["val"] = node.meta["val"]
    for node in moved:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in results))
    name = f"given_k_{moved[0].name}"
    module.add_submodule(name, GraphModule({}, inner))
    with graph.inserting_before(moved[-1].next):
        call = graph.call_function(CALL, (graph.get_attr(name), name, *given))
        call.meta["val"] = tuple(node.meta["val"] for node in results)
        for number, node in enumerate(results):
            result = graph.call_function(operator.getitem, (call, number))
            result.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(result, lambda user: user not in moved)
    for node in reversed(moved):
        graph.erase_node(node)


def _inputs_of(moved: list[Node]) -> Iterator[Node]:
    return (each for node in moved for each in node.all_input_nodes if each not in moved)
