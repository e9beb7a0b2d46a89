"""What a graph's results really need: which nodes run in eager, and which tensors reach memory."""

import contextlib

from torch.fx import Graph, Node

from accel_backend.planning.graph import TensorType, is_size
from accel_backend.planning.translate import Translation
from accel_backend.torch_compat import aten, is_view, must_run_in_order, mutates
from lowering.ir import Tensor
from lowering.refusal import Refusal
from lowering.sizes import Size


class Demand:
    """A view folds into each kernel that reads it, and also runs in eager if eager needs it."""

    def __init__(self, graph: Graph, translation: Translation) -> None:
        self.roots: dict[Node, Tensor] = {}  # the lowered nodes that eager or the caller reads
        self.sizes: dict[Node, Size] = {}  # the nodes that only work out a size
        self._translation = translation
        self._reached: set[Tensor] = set()
        self._found_at_run_time = _found_at_run_time(graph)
        self.assumed = {n: shapes for n in graph.nodes if (shapes := self._assumed_shapes(n))}
        needed = set(filter(self._has_effect, graph.nodes))
        eager = []
        for node in reversed(graph.nodes):
            if node not in needed:
                continue
            if translation.is_stored_by_kernel(node):
                self.roots[node] = translation.lowered[node]
                needed.update(self._eager_sources(self.roots[node]))
                continue
            eager.append(node)
            if (size := self._size(node)) is not None:
                self.sizes[node] = size
            needed.update(self.inputs_of(node))
        self.eager = eager[::-1]
        self.roots = dict(reversed(self.roots.items()))

    def inputs_of(self, node: Node) -> list[Node]:
        return [] if node in self.sizes else node.all_input_nodes

    def bypassed_in_vain(self) -> set[Node]:
        """The nodes that patterns worked round, and that something needs all the same."""
        bypassed = self._translation.bypassed
        return {bypassed[tensor.stage] for tensor in self._reached if tensor.stage in bypassed}

    def results(self) -> set[Node]:
        """The nodes whose memory the caller receives, rather than a copy in one of the inputs."""
        found = set()
        for node in self.eager[-1].all_input_nodes:
            while is_view(node):
                node = node.all_input_nodes[0]
            found.add(node)
        return {node for node in found if not node.meta["operation"].copied_to}

    def _has_effect(self, node: Node) -> bool:
        if node.target in (aten._assert_async.default, aten._assert_async.msg):
            condition = self._translation.lowered.get(node.all_input_nodes[0])
            return not (condition and condition.constant)
        if node.target is aten._assert_tensor_metadata.default:  # tracing has checked it
            return False
        if node in self._translation.lowered:
            return mutates(node)
        return (
            node in self.assumed or node.op == "output" or must_run_in_order(node) or mutates(node)
        )

    def _assumed_shapes(self, node: Node) -> dict[int | None, list[Size]]:
        """The results whose shape depends on the data, and yet is known to tracing.

        It knows from a run-time assertion, which it has then folded away as true.
        """
        operation, shapes = node.meta["operation"], {}
        if operation.finds_sizes and node not in self._translation.lowered:
            has_several = isinstance(operation.type, tuple)
            for number, x in enumerate(operation.type) if has_several else [(None, operation.type)]:
                if isinstance(x, TensorType) and x.shape:
                    with contextlib.suppress(Refusal):
                        shapes[number] = [*map(self._translation.symbols.size, x.shape)]
        return shapes

    def _size(self, node: Node) -> Size | None:
        """Asking a tensor for its size must not force it into memory."""
        example = node.meta["val"]
        if node.op != "call_function" or not is_size(example) or isinstance(example, bool):
            return None
        if must_run_in_order(node) or node in self._found_at_run_time:
            return None
        try:
            return self._translation.symbols.size(example)
        except Refusal:
            return None

    def _eager_sources(self, root: Tensor) -> list[Node]:
        sources, pending = [], [root]
        while pending:
            tensor = pending.pop()
            if tensor not in self._reached:
                self._reached.add(tensor)
                pending += [read.tensor for read in tensor.reads]
                if tensor.body is None:
                    sources.append(self._translation.node_of[tensor.origin])
        return sources


def _found_at_run_time(graph: Graph) -> set[Node]:
    """The nodes whose size may depend on the data, whatever tracing says of it.

    Once a run-time assertion equates such a size with another, tracing gives the other in its
    place. The assertion must still see the real one.
    """
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op == "call_function" and (
            node.meta["operation"].finds_sizes or not found.isdisjoint(node.all_input_nodes)
        ):
            found.add(node)
    return found
