"""The part of an ATen graph that a launch stands for, as Python that needs only torch."""

import math
import operator
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from accel_backend.planning.plan import Launch, Plan
from accel_backend.torch_compat import is_view
from lowering.ir import Buffer, Tensor
from lowering.sizes import Sizes


class Boundaries:
    """Which node each buffer of a plan holds. Partial results and a rule's own steps hold none."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.producers = {b: each for each in plan.launches for b in each.program.kernel.outputs}
        self.buffers = {node: buffer for buffer, node in plan.sources.items()} | {
            node: value.buffer
            for node, value in plan.lowered.items()
            if isinstance(value, Tensor) and not is_view(node) and value.buffer in self.producers
        }
        self.nodes = {buffer: node for node, buffer in self.buffers.items()}

    def is_in_memory(self, node: Node) -> bool:
        return node in self.buffers or node not in self.plan.lowered

    def shortened_dim(self, node: Node) -> int | None:
        """Of a sort whose users need one end, only that end is computed."""
        hint = self.plan.symbols.sizes.hint
        whole = (hint(self.plan.symbols.size(size)) for size in node.meta["val"].shape)
        kept = map(hint, self.buffers[node].shape)
        return next((dim for dim, (a, b) in enumerate(zip(whole, kept)) if a != b), None)

    @cached_property
    def references(self) -> dict[Launch, "Reference"]:
        """One for each launch that writes the value of some node."""
        written = (self.producers[buffer] for buffer in self.nodes if buffer in self.producers)
        return {launch: Reference(self, launch) for launch in dict.fromkeys(written)}

    def covering(self, launch: Launch) -> "Reference":
        """The launch's own reference, or that of a later launch which finishes its work."""
        later = (each for each in self.references.values() if launch in each.launches)
        return self.references.get(launch) or next(later)


class Reference:
    """The operators between a launch's outputs and the nearest values that eager also has.

    `launches` ends with that launch. Those before it make the inputs that eager never has.
    """

    def __init__(self, boundaries: Boundaries, launch: Launch) -> None:
        self._boundaries = boundaries
        self.outputs = [b for b in launch.program.kernel.outputs if b in boundaries.nodes]
        included = {launch}
        while True:
            self.launches = [each for each in boundaries.plan.launches if each in included]
            read = (buffer for each in self.launches for buffer in each.program.kernel.inputs)
            self.inputs = [
                b for b in dict.fromkeys(read) if boundaries.producers.get(b) not in included
            ]
            self._computed, self._given = self._walk(included)
            needed = {boundaries.producers[b] for b in self.inputs if not self._is_free(b)}
            if not needed:
                break
            included |= needed
        self.input_nodes = [boundaries.nodes[buffer] for buffer in self.inputs]

    def source(self, sizes: Sizes) -> str:
        """Defines `reference(*inputs)`, and expects the names `torch` and `aten`."""
        boundaries = self._boundaries
        inputs = {buffer: f"in{number}" for number, buffer in enumerate(self.inputs)}
        names = {node: node.name for node in self._computed}
        lines = []
        for node in sorted(self._given):
            if isinstance(example := node.meta["val"], int | torch.SymInt):
                names[node] = str(self._size(example, sizes))
            elif boundaries.buffers.get(node) in inputs:
                names[node] = inputs[boundaries.buffers[node]]
            else:
                names[node] = node.name
                lines.append(f"{node.name} = {self._zeros(example, sizes)}  # for its shape alone")
        lines += [f"{node.name} = {_call(node, names)}" for node in sorted(self._computed)]
        lines.append(f"return [{', '.join(self._result(b, sizes) for b in self.outputs)}]")
        return "\n    ".join([f"def reference({', '.join(inputs.values())}):", *lines])

    def _walk(self, included: set[Launch]) -> tuple[set[Node], set[Node]]:
        boundaries = self._boundaries
        computed: set[Node] = set()
        given: set[Node] = set()
        pending = [boundaries.nodes[buffer] for buffer in self.outputs]
        while pending:
            node = pending.pop()
            buffer = boundaries.buffers.get(node)
            is_own = buffer is not None and boundaries.producers.get(buffer) in included
            is_size = isinstance(node.meta["val"], int | torch.SymInt)
            if is_size or (boundaries.is_in_memory(node) and not is_own):
                given.add(node)
            elif node not in computed:
                computed.add(node)
                pending += node.all_input_nodes
        return computed, given

    def _is_free(self, buffer: Buffer) -> bool:
        """Whether the reference and the kernels would agree whatever the buffer held."""
        boundaries = self._boundaries
        if buffer not in boundaries.producers:
            return True
        nodes = [node for node in self._given if boundaries.buffers.get(node) is buffer]
        return bool(nodes) and not any(
            boundaries.shortened_dim(node) is not None
            or (node.target is operator.getitem and node.args[0] in self._computed)
            for node in nodes
        )

    def _result(self, buffer: Buffer, sizes: Sizes) -> str:
        node = self._boundaries.nodes[buffer]
        if (dim := self._boundaries.shortened_dim(node)) is None:
            return node.name
        start: Any = (*next(iter(node.users)).args, 0, 0)[2] or 0
        start = self._size(start.meta["val"], sizes) if isinstance(start, Node) else start
        length = sizes.hint(buffer.shape[dim])
        return f"{node.name}.narrow({dim}, {-length if start < 0 else 0}, {length})"

    def _size(self, size: int | torch.SymInt, sizes: Sizes) -> int:
        return sizes.hint(self._boundaries.plan.symbols.size(size))

    def _zeros(self, like: torch.Tensor, sizes: Sizes) -> str:
        shape, strides = ([self._size(n, sizes) for n in ns] for ns in (like.shape, like.stride()))
        kind = f"dtype={like.dtype}, device={str(like.device)!r}"
        return f"torch.empty_strided({shape}, {strides}, {kind}).zero_()"


def _call(node: Node, names: Mapping[Node, str]) -> str:
    args = [_literal(arg, names) for arg in node.args]
    if node.target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    args += [f"{name}={_literal(arg, names)}" for name, arg in node.kwargs.items()]
    prefix = "" if str(node.target).startswith("aten.") else "torch.ops."
    return f"{prefix}{node.target}({', '.join(args)})"


def _literal(value: Any, names: Mapping[Node, str]) -> str:
    if isinstance(value, Node):
        return names[value]
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, Iterable) and not isinstance(value, str):
        return f"[{', '.join(_literal(each, names) for each in value)}]"
    return repr(value)
