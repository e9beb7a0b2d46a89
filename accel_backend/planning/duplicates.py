"""Drops the nodes that repeat an earlier one, as each layer's copy of an attention mask does."""

import operator

from torch.fx import Graph, Node

from accel_backend.torch_compat import is_view, mutates
from lowering.rules import rule_for


def remove_duplicates(graph: Graph) -> None:
    """Only operators with rules are known to be pure. Each result keeps memory of its own."""
    if any(map(mutates, graph.nodes)):
        return
    returned = set()
    for node in graph.output_node().all_input_nodes:
        returned.add(node)
        while is_view(node) or node.target is operator.getitem:
            node = node.all_input_nodes[0]
            returned.add(node)
    first: dict[tuple[object, str], Node] = {}
    for node in list(graph.nodes):
        if node.target is operator.getitem or rule_for(node.target):
            # As text, in which 1, 1.0 and True differ, and so do 0.0 and -0.0.
            earlier = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if earlier is not node and node not in returned:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
