"""The branches of `torch.cond` and the parts of a `while_loop`, each of which is planned by itself.

A graph takes its subgraphs as its last inputs, so that its caller decides what runs them.
"""

from collections.abc import Callable, Iterator

from torch.fx import GraphModule, Node

from accel_backend.planning.fx import TracedRange, traced_sizes
from accel_backend.planning.graph import Graph
from accel_backend.torch_compat.control_flow import control_flow


def capture_subgraphs(module: GraphModule, capture: Callable[[GraphModule], Graph]) -> None:
    """Sets `meta["subgraph"]` on the nodes that name them."""
    for node, inner in _subgraphs(module):
        output = inner.graph.output_node()
        if not isinstance(output.args[0], list | tuple):  # as that of a loop's condition
            output.args = ((output.args[0],),)
        node.meta["subgraph"] = capture(inner)


def traced_family(module: GraphModule, graph: Graph) -> Iterator[tuple[Graph, list[TracedRange]]]:
    """The graph and then, depth first, its subgraphs, each with what tracing knew of its sizes."""
    yield graph, traced_sizes(module, graph)
    for (_, inner), subgraph in zip(_subgraphs(module), graph.subgraphs, strict=True):
        yield from traced_family(inner, subgraph)


def _subgraphs(module: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    for node in module.graph.find_nodes(op="get_attr"):
        inner = getattr(module, str(node.target), None)
        if isinstance(inner, GraphModule) and all(control_flow(x.target) for x in node.users):
            yield node, inner
