"""Makes the plan of a graph for the sizes of one call."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from torch.fx import GraphModule, Node

from accel_backend.planning.duplicates import remove_duplicates
from accel_backend.planning.found_sizes import defer_selections
from accel_backend.planning.frozen import frozen_operations
from accel_backend.planning.fx import from_fx, to_fx
from accel_backend.planning.graph import Graph, counting
from accel_backend.planning.in_place import write_in_place
from accel_backend.planning.literals import move_literals
from accel_backend.planning.liveness import Demand
from accel_backend.planning.narrowing import narrow_to_slices
from accel_backend.planning.overwrites import Overwrites
from accel_backend.planning.partition import Group, Partition, RefusedFusion
from accel_backend.planning.plan import LIBRARY, Launch, Plan, Unfused
from accel_backend.planning.python_floats import narrow_compared_floats
from accel_backend.planning.steps import Steps, operation_of, source
from accel_backend.planning.subgraphs import capture_subgraphs
from accel_backend.planning.symbols import Symbols
from accel_backend.planning.translate import Translation
from accel_backend.planning.trials import Trials
from accel_backend.planning.units import Units
from accel_backend.runtime import Runtimes
from accel_backend.torch_compat import is_attention
from lowering.ir import Origin, Tensor
from lowering.refusal import Refusal

FEW_SCORES = 16  # elements of the keys for each score, as in a decoding step


def captured(module: GraphModule) -> Graph:
    """A traced module as the planner takes it."""
    defer_selections(module)
    capture_subgraphs(module, captured)
    narrow_compared_floats(module.graph)
    move_literals(module)
    remove_duplicates(module.graph)
    narrow_to_slices(module.graph)
    write_in_place(module.graph, *module.meta.get("updates", ({}, ())))
    return from_fx(module)


def make_plan(graph: Graph, sizes: Sequence[int], runtimes: Runtimes) -> Plan:
    """Plan, and plan again without whatever a target turns out to refuse or to leave to torch."""
    nodes, symbols, trials = to_fx(graph), Symbols(graph, sizes), Trials()
    frozen = frozen_operations(graph)
    for node in nodes.nodes:
        node.meta["is_frozen"] = node.name in frozen
        if (operation := node.meta["operation"]).is_byte_table:
            node.meta["counts_bits"] = symbols.sizes.fix(symbols.size(counting(operation)))
    withheld: dict[Node, str] = {}
    unfused: list[RefusedFusion] = []
    unavoidable: set[Node] = set()
    while True:
        translation = Translation(
            nodes, symbols, lambda device: runtimes[device].target, withheld, unavoidable
        )
        demand = Demand(nodes, translation)
        if needed := demand.bypassed_in_vain():
            unavoidable |= needed
            continue
        partition = _partition(translation, demand, trials)
        newly_withheld = dict.fromkeys(_spilled_attention(partition, translation), LIBRARY)
        newly_withheld |= _to_withhold(partition, translation)
        newly_withheld = newly_withheld or dict(_refused_after_all(partition, translation, trials))
        if not newly_withheld:
            break
        withheld |= newly_withheld
        # The next round never sees these products, nor why their readers did not take them in.
        refused = partition.refused_fusions
        unfused += [r for r in refused if withheld.get(translation.node_of[r.producer]) == LIBRARY]
    steps = sorted(partition.steps, key=lambda step: step is demand.eager[-1])
    Overwrites(partition, translation, demand, trials).apply(steps)
    written = Steps(translation, demand, runtimes)
    for step in steps:
        if isinstance(step, Node):
            written.run_in_eager(step)
        else:
            written.launch(partition.tried(step)[0], trials)
    return Plan(
        graph,
        tuple(written.steps),
        symbols.domain(),
        tuple(operation_of(node).name for node in translation.lowered),
        written.cuts(),
        tuple(_plain([*unfused, *partition.refused_fusions])),
        written.intermediate_bytes,
        tuple(sorted({s.runtime.note for s in written.steps if isinstance(s, Launch)} - {""})),
    )


def _plain(refused: Iterable[RefusedFusion]) -> Iterator[Unfused]:
    return (Unfused(source(why.producer), source(why.consumer), why.reason) for why in refused)


def _partition(translation: Translation, demand: Demand, trials: Trials) -> Partition:
    """A unit that its target refuses gets another chance, with plain operands from memory.

    So does a product that would be written in more bits than its readers use.
    """
    forced: set[Tensor] = set()
    while True:
        units = Units(demand.roots.values(), forced, translation.symbols.sizes)
        partition = Partition(translation, demand, units, trials)
        refused = (group for group in partition.groups if partition.tried(group)[1].refusal)
        operands = {r.tensor for group in refused for unit in group.members for r in unit.reads}
        operands |= set(partition.late_roundings())
        operands = {tensor for tensor in operands if tensor.reads and tensor not in units}
        if not operands:
            return partition
        forced |= operands


def _to_withhold(partition: Partition, translation: Translation) -> Iterator[tuple[Node, str]]:
    """The library would do all of an operator, though a pattern had made it several products."""
    products = Counter(each.origin for group in partition.groups for each in group.products)
    for group in partition.groups:
        _, verdict = partition.tried(group)
        if verdict.refusal:
            yield translation.node_of[group.members[0].origin], verdict.refusal
        elif verdict.prefers_library and products[group.products[0].origin] == 1:
            yield translation.node_of[group.products[0].origin], LIBRARY


def _spilled_attention(partition: Partition, translation: Translation) -> Iterator[Node]:
    """The library never writes the scores, which matters unless they are few beside the keys."""
    first: dict[Origin, tuple[Tensor, Group]] = {}
    for group in partition.groups:
        for product in group.products:
            scores, maker = first.setdefault(product.origin, (product, group))
            node, hint = translation.node_of[product.origin], translation.symbols.sizes.hint
            if maker is not group and is_attention(node.target):
                keys = max(hint(read.tensor.numel) for read in scores.reads)
                if FEW_SCORES * hint(scores.numel) > keys:
                    yield node


def _refused_after_all(
    partition: Partition, translation: Translation, trials: Trials
) -> Iterator[tuple[Node, str]]:
    """A verdict may come from a like group, whose axes a target saw in another order."""
    for group in partition.groups:
        try:
            assert trials.model_for(partition.tried(group)[0]).schedules
        except Refusal as refusal:
            yield translation.node_of[group.members[0].origin], str(refusal)
