"""Lets the kernel that makes an input's new value write it over the old, as an optimiser does.

The graph is planned as if it changed nothing. Only then is each such result given the input's
memory, if no later step reads that. AOTAutograd is left to copy the input to itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch.fx import Node

from accel_backend.planning.liveness import Demand
from accel_backend.planning.partition import Group, Partition, Step
from accel_backend.planning.translate import Translation, owner
from accel_backend.planning.trials import Candidate, Trials
from accel_backend.torch_compat import is_view
from lowering.ir import InRange, Tensor
from lowering.refusal import Refusal
from lowering.rules import Builder, Layout, Operand


class Overwrites:
    """Changes the candidates of a partition's groups, and the roots that those store."""

    def __init__(
        self, partition: Partition, translation: Translation, demand: Demand, trials: Trials
    ) -> None:
        self._partition = partition
        self._translation = translation
        self._demand = demand
        self._trials = trials
        self._inputs = {node.name: node for node in translation.epoch if node.op == "placeholder"}

    def apply(self, steps: Sequence[Step]) -> None:
        results = set(self._demand.eager[-1].all_input_nodes)  # themselves, and not views of them
        roots = self._demand.roots.items()
        if not (updates := {x: node for node, x in roots if node in results and copied_to(node)}):
            return
        read_later: set[Node] = set()
        checks: set[Node] = set()  # of indices, in this step and the later ones
        for step in reversed(steps):
            if isinstance(step, Group):
                checks.update(self._checks(step))
                # Eager would not have written what comes after an operator that raises.
                safe = {
                    tensor: node
                    for tensor in step.members
                    if (node := updates.get(tensor)) and all(node < check for check in checks)
                    if self._inputs[copied_to(node)] not in read_later
                }
                self._overwrite(step, safe)
            read_later.update(map(owner, self._sources(step)))

    def _overwrite(self, group: Group, updates: dict[Tensor, Node]) -> None:
        """All that the kernel can write in place together, or else each that it can add."""
        if updates and not self._attempt(group, updates) and len(updates) > 1:
            for tensor, node in updates.items():
                self._attempt(group, {tensor: node})

    def _attempt(self, group: Group, updates: dict[Tensor, Node]) -> bool:
        candidate, _ = self._partition.tried(group)
        try:
            patches = {new: self._patch(candidate, new, node) for new, node in updates.items()}
            changed = replace(candidate, outputs=[patches.get(x, x) for x in candidate.outputs])
            if (verdict := self._trials.verdict(changed, is_fusion=False)).refusal:
                return False
            assert self._trials.model_for(changed).schedules
        except Refusal:
            return False
        group.tried = changed, verdict
        self._demand.roots |= {node: patches[new] for new, node in updates.items()}
        return True

    def _patch(self, candidate: Candidate, new: Tensor, node: Node) -> Tensor:
        source, translation = self._inputs[copied_to(node)], self._translation
        loaded = (x for x in candidate.tensors if translation.node_of[x.origin] is source)
        old = next(loaded, None) or translation.from_memory(source, candidate.target)
        if new.is_patch or _layout(old) != _layout(new):
            raise Refusal("it is not a plain result, laid out as the input is")
        device = translation.device_of(new.origin)
        if device != translation.device_of(old.origin):
            raise Refusal("the input is on another device")
        b = Builder(new.origin, _layout(new), device, candidate.sizes, candidate.target)
        b.destination = old
        return b.scatter(Operand(b, old), new.shape, range(new.ndim), Operand(b, new)).tensor

    def _checks(self, group: Group) -> Iterator[Node]:
        candidate, _ = self._partition.tried(group)
        for tensor in candidate.tensors:
            if isinstance(tensor.body, InRange) and not candidate.is_loaded(tensor):
                yield self._translation.node_of[tensor.origin]

    def _sources(self, step: Step) -> list[Node]:
        """The nodes whose memory the step reads."""
        if isinstance(step, Group):
            tensors = self._partition.tried(step)[0].tensors
            return [self._translation.node_of[x.origin] for x in tensors if x.body is None]
        return [] if step.op == "output" or is_view(step) else self._demand.inputs_of(step)


def copied_to(node: Node) -> str:
    return node.meta["operation"].copied_to


def _layout(x: Tensor) -> Layout:
    strides = (0 if size == 1 else stride for size, stride in zip(x.shape, x.buffer.strides))
    return Layout(x.dtype, x.shape, tuple(strides))
