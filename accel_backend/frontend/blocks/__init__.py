"""Trains through a wide softmax a block of rows at a time, so that no whole scores are ever kept.

The scores are a head's logits, or those of attention that is written out. Before the joint graph is
partitioned, their gradients move into the forward pass, or else they are marked to be computed
again. Afterwards, whichever graph has the gradients is unrolled over the blocks.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from accel_backend.frontend.blocks.hoisting import hoist_gradients
from accel_backend.frontend.blocks.region import region_of
from accel_backend.frontend.blocks.tidying import loss_by_rows, without_round_trips
from accel_backend.frontend.blocks.unrolling import BLOCK_BYTES, count_blocks, unroll
from accel_backend.planning.alignment import PRODUCTS
from accel_backend.planning.editing import bytes_of, example, reached, shape_of
from accel_backend.torch_compat import aten

Partition = Callable[[GraphModule, int], tuple[GraphModule, GraphModule]]

LEAST_WIDTH = 4  # times the depth, below which the scores are no larger than what is around them
_SOFTMAXES = {
    *(aten._softmax.default, aten._safe_softmax.default),
    *(aten._log_softmax.default, aten.logsumexp.default),
}
_BLOCKS = "accel_blocks"  # in the `meta` of the scores: whether their gradients were hoisted


def partition_in_blocks(
    joint: GraphModule, outputs: int, partition: Partition
) -> tuple[GraphModule, GraphModule]:
    """`outputs` counts those of the forward pass, which come first."""
    graph, hoisted = joint.graph, []
    for scores in [node for node in graph.nodes if _is_candidate(node)]:
        hoisted += _prepare(scores, outputs)
    # As outputs for a moment, they are sure to stay in the forward pass.
    _splice_outputs(graph, outputs, 0, hoisted)
    forward, backward = partition(joint, outputs + len(hoisted))
    _splice_outputs(forward.graph, outputs, len(hoisted), [])
    for module in (forward, backward):
        marked = [x for x in module.graph.nodes if x.meta.get(_BLOCKS) is (module is forward)]
        for scores in marked:
            region = region_of(scores, set(module.graph.nodes)) if scores.users else None
            if region and (count := count_blocks(region)) > 1:
                unroll(region, count)
        if marked:
            module.recompile()
    return forward, backward


def _is_candidate(node: Node) -> bool:
    if node.target not in PRODUCTS or bytes_of(node) < 2 * BLOCK_BYTES:
        return False
    right: Any = node.args[-1]
    depth, width = map(example, shape_of(right)[-2:])
    return width >= LEAST_WIDTH * depth and bytes_of(node) >= bytes_of(right)


def _prepare(scores: Node, outputs: int) -> list[Node]:
    graph = scores.graph
    if scores not in _forward(graph, outputs) or not _feeds_a_softmax(scores):
        return []
    loss_by_rows(scores)
    without_round_trips(scores)
    tangents = (node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name)
    if gradients := hoist_gradients(scores, reached(tangents, lambda node: node.users)):
        scores.meta[_BLOCKS] = True
        for node in gradients:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return gradients
    region = region_of(scores, {*_forward(graph, outputs), graph.output_node()})
    if region and count_blocks(region) > 1:
        scores.meta[_BLOCKS] = False
        for node in filter(region.is_wide, region.members):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return []


def _feeds_a_softmax(scores: Node) -> bool:
    def users(node: Node) -> list[Node]:
        return [] if node is not scores and node.target in PRODUCTS else list(node.users)

    def is_wide(node: Node) -> bool:
        return 4 * bytes_of(node) >= bytes_of(scores)

    after = reached([scores], lambda node: users(node) if is_wide(node) else ())
    return any(node.target in _SOFTMAXES for node in after)


def _forward(graph: Graph, outputs: int) -> set[Node]:
    results: Any = graph.output_node().args[0]
    nodes = (each for each in results[:outputs] if isinstance(each, Node))
    return reached(nodes, lambda node: node.all_input_nodes)


def _splice_outputs(graph: Graph, place: int, removed: int, added: list[Node]) -> None:
    if not (removed or added):
        return
    output = graph.output_node()
    old: Any = output.args[0]
    output.update_arg(0, type(old)([*old[:place], *added, *old[place + removed :]]))
    if described := output.meta.get("desc"):
        kept = described[:place], described[place + removed :]
        output.meta["desc"] = [*kept[0], *[None] * len(added), *kept[1]]
