"""From an ATen graph to IR tensors, as far as there are rules and the target agrees."""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from accel_backend.planning.graph import TensorType, TracedSize, is_size
from accel_backend.planning.plan import EMPTY
from accel_backend.planning.python_floats import is_among_numbers, is_float, is_on_python_floats
from accel_backend.planning.symbols import Symbols
from accel_backend.torch_compat import (
    aten,
    changes_layout,
    is_random,
    is_view,
    mutates,
    operator_name,
)
from lowering.ir import Axis, Origin, Read, Tensor
from lowering.ir.dtypes import NAMES
from lowering.patterns import PATTERNS, Match
from lowering.refusal import Refusal
from lowering.rules import Builder, Layout, Operand, rule_for
from lowering.sizes import Size
from lowering.targets.base import Target


class Translation:
    """Each node becomes IR or has a reason why not. `withheld` names nodes not to try.

    A node with both is folded into the kernels that read it, and runs in eager if eager needs it.
    An operator that writes in place ends an epoch, and later epochs read earlier ones from memory.
    """

    def __init__(
        self,
        graph: Graph,
        symbols: Symbols,
        target_for: Callable[[torch.device], Target],
        withheld: Mapping[Node, str],
        unavoidable: Collection[Node] = (),
    ) -> None:
        self._unavoidable = unavoidable
        self.symbols = symbols
        self.target_for = target_for
        self.node_of: dict[Origin, Node] = {}
        if writer := next(filter(changes_layout, graph.nodes), None):
            reason = f"{operator_name(writer.target)} may change a layout in place"
            withheld = dict.fromkeys(graph.nodes, reason)
        if any(x.device.type != "cpu" for node in graph.nodes for x in _examples(node)):
            withheld = {**withheld, **dict.fromkeys(filter(is_among_numbers, graph.nodes), "")}
        self._uses_patterns = True
        self._translate(graph, withheld)
        if any(self._needs_whole(node, x) for node in graph.nodes for x in node.all_input_nodes):
            self._uses_patterns = False
            self._translate(graph, withheld)

    def _translate(self, graph: Graph, withheld: Mapping[Node, str]) -> None:
        self.lowered: dict[Node, Any] = {}  # a Tensor, or a tuple with None for unused results
        self.refusals: dict[Node, str] = {}
        self.cuts: dict[Node, Any] = {}  # as patterns declare them
        self.bypassed: dict[object, Node] = {}  # the stages that patterns mean to do without
        self.epoch: dict[Node, int] = {}
        self._now = 0
        self._in_memory: dict[tuple[Node, bool], Tensor] = {}
        for node in graph.nodes:
            self.epoch[node] = self._now
            if node.op == "call_function" and _examples(node):
                try:
                    if node in withheld:
                        raise Refusal(withheld[node])
                    self.lowered[node] = self._lower(node)
                except Refusal as refusal:
                    self.refusals[node] = "" if is_on_python_floats(node) else str(refusal)
            if mutates(node):
                self._now += 1
                self._in_memory = {}

    def _needs_whole(self, node: Node, source: Node) -> bool:
        """Whether the node reads from memory a result of which only one end was made."""
        is_later = self.epoch[node] != self.epoch[source] and node.op != "output"
        return (is_later or node in self.refusals) and self._is_cut_short(source)

    def _is_cut_short(self, node: Node) -> bool:
        """Whether a pattern made only one end of the result, counting on rules for its users."""
        tensor = self.lowered.get(node)
        if not isinstance(tensor, Tensor):
            return False
        return self.symbols.sizes.value(tensor.numel) != self.symbols.value(
            node.meta["val"].numel()
        )

    def is_stored_by_kernel(self, node: Node) -> bool:
        """Whether a kernel writes the node's result when memory must hold it, or eager does."""
        return node in self.lowered and node not in self.refusals and not is_view(node)

    def device_of(self, origin: Origin) -> torch.device:
        return _examples(self.node_of[origin])[0].device

    def _lower(self, node: Node) -> Any:
        if node.target is operator.getitem:
            results, number = node.args
            if not isinstance(results, Node) or results not in self.lowered:
                raise Refusal("its operator runs in eager")
            self.epoch[node] = self.epoch[results]
            return self.lowered[results][number]
        if not rule_for(node.target) and node.target not in PATTERNS:
            raise Refusal(
                IN_PLACE if mutates(node) else DRAW if is_random(node.target) else NO_RULE
            )
        examples = _examples(node)
        device = examples[0].device
        tensors = (x for x in node.all_input_nodes if x in self.lowered or not is_float(x))
        if any(x.device != device for arg in tensors for x in _examples(arg)):
            raise Refusal("its tensors are on several devices")
        target = self.target_for(device)
        # A view's pieces are never stored, so no later step would notice an empty one.
        result, *_ = (self._layout(x, target) for x in examples[: None if is_view(node) else 1])
        b = Builder(self._origin(node), result, device, self.symbols.sizes, target)
        self._offer_memory(node, b)
        results = self._apply(node, b, target)
        if b.destination:
            return results.tensor
        if isinstance(results, Operand):
            return self._as_eager_gives(results, examples[0], b, target)
        if any(user.users and results[user.args[1]] is None for user in node.users):
            raise Refusal("a result that only eager computes is in use")
        return tuple(
            x and self._as_eager_gives(x, example, b, target)
            for x, example in zip(results, examples, strict=True)
        )

    def _offer_memory(self, node: Node, b: Builder) -> None:
        """Tells the rule whether it must, or may, overwrite its first argument."""
        first = next(iter(node.all_input_nodes), None)
        if first and mutates(node):
            if owner(first).op != "placeholder" and (is_view(first) or len(first.users) > 1):
                raise Refusal(IN_PLACE)
            b.destination = self.from_memory(first, b.target)
        elif first in self.lowered and len(first.users) == 1 and self.epoch[first] == self._now:
            tensor, uses = self.lowered[first], list[Node]()
            map_arg((node.args, node.kwargs), uses.append)
            if isinstance(tensor, Tensor) and tensor.is_patch and uses.count(first) == 1:
                b.spare = tensor

    def _apply(self, node: Node, b: Builder, target: Target) -> Any:
        def lowered(argument: Any) -> Any:
            return map_arg(argument, lambda source: self._argument(source, b, target))

        def lowered_nearby(argument: Any) -> Any:
            """A pattern would not see a write between the operators that it joins."""
            return lowered(map_arg(argument, self._of_this_epoch))

        args, kwargs = lowered(self._without_empty_pieces(node)), lowered(node.kwargs)
        if b.destination:
            args = Operand(b, b.destination), *args[1:]
        match = Match(
            node,
            lowered_nearby,
            lambda *cut: self.cuts.update({node: cut}),
            lambda tensor: self.node_of[tensor.origin],
            self._bypasses,
        )
        reason = "only other forms of it have a rule"
        for pattern in PATTERNS.get(node.target, ()) if self._uses_patterns else ():
            try:
                if (results := pattern(b, match, *args, **kwargs)) is not None:
                    return results
            except Refusal as refusal:
                reason = str(refusal)
                self.cuts.pop(node, None)
        if not (rule := rule_for(node.target)):
            raise Refusal(reason)
        return rule(b, *args, **kwargs)

    def _bypasses(self, tensor: Tensor) -> bool:
        node = self.node_of[tensor.origin]
        if node not in self._unavoidable:
            self.bypassed[tensor.stage] = node
        return node not in self._unavoidable

    def _of_this_epoch(self, node: Node) -> Node:
        if self.epoch.get(node, self._now) != self._now and not is_size(node.meta["val"]):
            raise Refusal("an operator between its parts writes in place")
        return node

    def _without_empty_pieces(self, node: Node) -> Any:
        """The arguments. A cache often starts as an empty tensor, to which `cat` appends."""
        if node.target is not aten.cat.default:
            return node.args
        pieces: Any = node.args[0]
        return [each for each in pieces if each.meta["val"].numel() != 0], *node.args[1:]

    def _as_eager_gives(
        self, x: Operand, example: TensorType, b: Builder, target: Target
    ) -> Tensor:
        if b.origin.is_view:
            return x.tensor
        layout = self._layout(example, target)
        x = b.cast(x, layout.dtype)
        if not self._is_dense(layout) or self._size(example.offset, target) != 0:
            node = self.node_of[b.origin]
            if len(_examples(node)) > 1:
                raise Refusal(NOT_DENSE)
            self.refusals[node] = NOT_DENSE
            return x.tensor
        is_own, is_patch = x.tensor.origin is b.origin, x.tensor.is_patch
        if is_own and is_patch and x.tensor.strides == layout.strides:
            return x.tensor
        if not is_own or is_patch or x.tensor.strides is not None:
            x = b.expand(x, x.shape)  # a result is new memory, even if it equals an argument
        x.tensor.strides = layout.strides
        return x.tensor

    def _argument(self, node: Node, b: Builder, target: Target) -> Any:
        example = node.meta["val"]
        if is_size(example):
            return self._size(example, target)
        if not isinstance(example, TensorType):
            kind = getattr(example, "name", "tuple")
            raise Refusal(f"an argument of type {kind} is only known at run time")
        if node in self.lowered and self.epoch[node] == self._now:
            return Operand(b, self.lowered[node])
        return Operand(b, self.from_memory(node, target, is_on_host=example.device != b.device))

    def from_memory(self, node: Node, target: Target, is_on_host: bool = False) -> Tensor:
        if (key := (node, is_on_host)) not in self._in_memory:
            layout = self._layout(node.meta["val"], target)
            axes, origin = tuple(map(Axis, layout.shape)), self._origin(node, is_on_host)
            tensor = Tensor(axes, layout.dtype, None, origin, layout.strides, owner(node))
            self._in_memory[key] = tensor
        tensor = self._in_memory[key]
        target.check(Read(tensor, (), ()))
        return tensor

    def _origin(self, node: Node, is_on_host: bool = False) -> Origin:
        operation = node.meta["operation"]
        traits = is_view(node), node.meta.get("is_frozen", False), is_on_host
        origin = Origin(operation.op, operation.location, operation.code, *traits)
        self.node_of[origin] = node
        return origin

    def _size(self, size: TracedSize, target: Target) -> Size:
        converted = self.symbols.size(size)
        return self.symbols.sizes.fix(converted) if target.static_shapes else converted

    def _layout(self, x: TensorType, target: Target) -> Layout:
        if x.dtype not in NAMES or not x.is_plain:
            raise Refusal(f"{x.dtype} in this layout is not supported")
        shape = tuple(self._size(size, target) for size in x.shape)
        if not all(self.symbols.sizes.at_most(1, size) for size in shape):
            raise Refusal(EMPTY)
        return Layout(x.dtype, shape, tuple(self._size(stride, target) for stride in x.strides))

    def _is_dense(self, layout: Layout) -> bool:
        value, filled = self.symbols.sizes.value, 1
        for stride, size in sorted(zip(map(value, layout.strides), map(value, layout.shape))):
            if size != 1 and stride != filled:
                return False
            filled *= size
        return True


NO_RULE = "it has no rule"
DRAW = "it draws eager's random numbers"
IN_PLACE = "it writes in place, which only eager does"
NOT_DENSE = "its result does not fill a block of memory"


def owner(node: Node) -> Node:
    """The node whose memory this one shows."""
    while (is_view(node) or mutates(node)) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _examples(node: Node) -> list[TensorType]:
    return node.meta["operation"].tensors
