"""A graph's plan for one range of sizes: its launches and its eager operators, in order."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from accel_backend.planning.duplicates import remove_duplicates
from accel_backend.planning.liveness import Demand
from accel_backend.planning.partition import Partition, RefusedFusion
from accel_backend.planning.symbols import Symbols
from accel_backend.planning.translate import Translation
from accel_backend.planning.trials import Candidate, Trials
from accel_backend.planning.units import Units
from accel_backend.runtime import Runtime, Runtimes
from accel_backend.torch_compat import is_view, op_name
from lowering.ir import Buffer, Tensor
from lowering.ir.verifier import verify
from lowering.refusal import Refusal
from lowering.sizes import product
from lowering.targets.base import Program

LIBRARY = "torch's library is faster"
_LIBRARY_WORDS = ("attention", "convolution", "grouped_mm")


@dataclass(frozen=True, eq=False)
class Launch:
    program: Program
    runtime: Runtime
    device: torch.device


@dataclass(frozen=True, eq=False)
class Plan:
    steps: list[Node | Launch]
    symbols: Symbols
    demand: Demand
    lowered: dict[Node, Any]  # a Tensor for each result of the nodes that became IR
    sources: dict[Buffer, Node]  # the inputs and the eager results that kernels read
    refusals: dict[Node, str]
    refused_fusions: list[RefusedFusion]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def eager_operators(self) -> Iterator[tuple[Node, str]]:
        """The operators that eager computes, each with the reason, which may be `LIBRARY`."""
        for node in self.demand.eager:
            if node in self.refusals and hasattr(node.target, "namespace") and not is_view(node):
                is_library = any(word in op_name(node) for word in _LIBRARY_WORDS)
                yield node, LIBRARY if is_library else self.refusals[node]

    def intermediate_bytes(self) -> int:
        """What kernels and eager operators write to memory, less the graph's results."""
        results = self.demand.results()
        kept = {tensor.buffer for node, tensor in self.demand.roots.items() if node in results}
        written = (buffer for launch in self.launches for buffer in launch.program.kernel.outputs)
        sizes = [product(b.shape) * b.dtype.itemsize for b in written if b not in kept]
        for node in (self.refusals.keys() & self.demand.eager) - results:
            example = node.meta["val"]
            if isinstance(example, torch.Tensor) and not is_view(node):
                with contextlib.suppress(Refusal):  # the size depends on the data
                    sizes.append(self.symbols.size(example.numel()) * example.itemsize)
        sizes += [each.program.schedule.scratch_bytes(self.symbols.sizes) for each in self.launches]
        return sum(map(self.symbols.sizes.hint, sizes))


def make_plan(graph: Graph, symbols: Symbols, runtimes: Runtimes) -> Plan:
    """Plan, and plan again without whatever a target turns out to refuse or to leave to torch."""
    remove_duplicates(graph)
    withheld: dict[Node, str] = {}
    trials = Trials()
    while True:
        translation = Translation(graph, symbols, lambda device: runtimes[device].target, withheld)
        demand = Demand(graph, translation)
        units, partition = _partition(translation, demand, trials)
        newly_withheld = dict(_to_withhold(partition, translation))
        newly_withheld = newly_withheld or dict(_refused_after_all(partition, translation))
        if not newly_withheld:
            break
        withheld |= newly_withheld
    steps: list[Node | Launch] = []
    for step in partition.steps:
        if isinstance(step, Node):
            steps.append(step)
        else:
            steps += _launches(partition.tried(step)[0], translation, runtimes)
    sources = {t.buffer: translation.node_of[t.origin] for t in units.order if t.body is None}
    lowered, refusals = translation.lowered, translation.refusals
    return Plan(steps, symbols, demand, lowered, sources, refusals, partition.refused_fusions)


def _partition(translation: Translation, demand: Demand, trials: Trials) -> tuple[Units, Partition]:
    """A unit that its target refuses gets another chance, with plain operands from memory."""
    forced: set[Tensor] = set()
    while True:
        units = Units(demand.roots.values(), forced, translation.symbols.sizes)
        partition = Partition(translation, demand, units, trials)
        refused = (group for group in partition.groups if partition.tried(group)[1].refusal)
        operands = {r.tensor for group in refused for unit in group.members for r in unit.reads}
        operands = {tensor for tensor in operands if tensor.reads and tensor not in units}
        if not operands:
            return units, partition
        forced |= operands


def _to_withhold(partition: Partition, translation: Translation) -> Iterator[tuple[Node, str]]:
    for group in partition.groups:
        _, verdict = partition.tried(group)
        if verdict.refusal:
            yield translation.node_of[group.members[0].origin], verdict.refusal
        elif verdict.prefers_library:
            yield translation.node_of[group.products[0].origin], LIBRARY


def _refused_after_all(
    partition: Partition, translation: Translation
) -> Iterator[tuple[Node, str]]:
    """A verdict may come from a like group, whose axes a target saw in another order."""
    for group in partition.groups:
        try:
            assert partition.tried(group)[0].schedules
        except Refusal as refusal:
            yield translation.node_of[group.members[0].origin], str(refusal)


def _launches(
    candidate: Candidate, translation: Translation, runtimes: Runtimes
) -> Iterator[Launch]:
    device = translation.device_of(candidate.outputs[0].origin)
    for schedule in candidate.schedules:
        verify(schedule.kernel)
        yield Launch(candidate.target.program(schedule), runtimes[device], device)
