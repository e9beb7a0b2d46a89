"""Groups units into kernels, and orders them among the operators that run in eager."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import networkx as nx
from torch.fx import Node

from accel_backend.planning.chains import Chain, chain_to
from accel_backend.planning.dependencies import Dependencies
from accel_backend.planning.liveness import Demand
from accel_backend.planning.merge_order import first_groups, in_turn
from accel_backend.planning.translate import Translation
from accel_backend.planning.trials import Candidate, Trials, Verdict
from accel_backend.planning.units import Units
from accel_backend.torch_compat import must_run_in_order, mutates
from lowering.ir import Dot, Origin, Tensor, volume
from lowering.refusal import Refusal
from lowering.targets.base import Target

MOST_BETWEEN = 4  # groups that a merge takes in because they lie between its two ends
MOST_IN_CHAIN = 12  # the same, between the scores of a softmax and the product that it weighs


@dataclass(eq=False)
class Group:
    """The units of one kernel."""

    members: tuple[Tensor, ...]
    target: Target
    tried: tuple[Candidate, Verdict] | None = None

    @property
    def products(self) -> list[Tensor]:
        return [member for member in self.members if isinstance(member.stage, Dot)]


Step = Node | Group


@dataclass(frozen=True)
class RefusedFusion:
    producer: Origin
    consumer: Origin
    reason: str


class Partition:
    """Merges each unit with those that it reads, wherever the result is legal and acyclic."""

    def __init__(
        self, translation: Translation, demand: Demand, units: Units, trials: Trials
    ) -> None:
        self._trials = trials
        self._translation = translation
        self._sizes = translation.symbols.sizes
        self._roots = set(demand.roots.values())
        self._units = units
        self._readers: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._refused: dict[tuple[Group, Group], tuple[Tensor, Tensor, str]] = {}
        self._chained: dict[Tensor, set[Tensor]] = {}  # for a product, what makes its weights
        self._group_of = self._one_group_each()
        edges = [
            (source, unit)
            for unit in self._group_of
            for source in sorted(units.sources[unit], key=self._node, reverse=True)
            if source in units
        ]
        for source, unit in edges:
            self._readers[source].append(unit)
        chains = list(self._chains())
        self._dependencies = self._connect(demand, chains)
        for cast, product in units.rounded.items():
            self._try_merge(product, cast)
        for chain in chains:
            self._try_chain(chain)
        mergeable = ((source, unit) for source, unit in edges if source is not unit.overwrites)
        for edge in in_turn(mergeable, self._sizes, lambda x: bool(self._group_of[x].products)):
            self._try_merge(*edge)
        self.steps: list[Step] = self._dependencies.in_order()
        self.groups = [step for step in self.steps if isinstance(step, Group)]

    @property
    def refused_fusions(self) -> list[RefusedFusion]:
        """For each two kernels that stayed apart, the last reason given."""
        apart = {}
        for source, reader, reason in self._refused.values():
            producer, consumer = self._group_of[source], self._group_of[reader]
            if producer is not consumer:
                # Two steps of one operator would tell the user nothing.
                origins = (unit.origin for unit in (reader, *consumer.members))
                named = next((each for each in origins if each is not source.origin), reader.origin)
                apart[producer, consumer] = RefusedFusion(source.origin, named, reason)
        return list(apart.values())

    def late_roundings(self) -> Iterator[Tensor]:
        """The casts of products that are written to memory before they are rounded."""
        for group in (each for each in self.groups if each.target.limits.rounds_stored_products):
            yield from filter(None, map(self._units.roundings.get, self._outputs(group.members)))

    def tried(self, group: Group, is_fusion: bool = False) -> tuple[Candidate, Verdict]:
        if not group.tried:
            members, units = set(group.members), self._units
            candidate = Candidate(
                list(self._outputs(group.members)),
                lambda tensor: tensor in units and tensor not in members,
                group.target,
                self._sizes,
            )
            group.tried = candidate, self._trials.verdict(candidate, is_fusion)
        return group.tried

    def _one_group_each(self) -> dict[Tensor, Group]:
        groups, translation = dict[Tensor, Group](), self._translation
        for members in first_groups(self._units, self._roots, translation):
            target = translation.target_for(translation.device_of(members[0].origin))
            groups |= dict.fromkeys(members, Group(members, target))
        return groups

    def _connect(self, demand: Demand, chains: Iterable[Chain]) -> Dependencies:
        graph = nx.DiGraph()
        graph.add_nodes_from([*demand.eager, *self._group_of.values()])

        maker = partial(self._maker, demand=demand)
        for node in demand.eager:
            graph.add_edges_from((maker(source), node) for source in demand.inputs_of(node))
        for unit, group in self._group_of.items():
            for read in self._units.sources[unit]:
                graph.add_edge(self._group_of.get(read) or maker(self._node(read)), group)
        graph.add_edges_from(pairwise(filter(must_run_in_order, demand.eager)))
        graph.add_edges_from(list(self._around_writes(graph, demand)))
        for chain in chains:  # so that these lie between its ends, and merge with it
            end = self._group_of[chain.product]
            beside = (self._group_of[unit] for unit in chain.beside)
            graph.add_edges_from(
                [(each, end) for each in beside if not nx.has_path(graph, end, each)]
            )
        return Dependencies(graph, self._priority)

    def _maker(self, node: Node, demand: Demand) -> Step:
        return self._group_of[demand.roots[node]] if node in demand.roots else node

    def _around_writes(self, steps: Iterable[Step], demand: Demand) -> Iterator[tuple[Step, Step]]:
        """Nothing moves past an operator that writes in place."""
        writers = [self._maker(node, demand) for node in self._translation.epoch if mutates(node)]
        for step in steps:
            epoch = self._translation.epoch[self._priority(step)]
            if epoch > 0:
                yield writers[epoch - 1], step
            if epoch < len(writers) and step is not writers[epoch]:
                yield step, writers[epoch]

    def _node(self, tensor: Tensor) -> Node:
        return self._translation.node_of[tensor.origin]

    def _priority(self, step: Step) -> Node:
        """Nodes compare by their place in the graph, which keeps the user's order."""
        return step if isinstance(step, Node) else max(map(self._node, step.members))

    def _chains(self) -> Iterator[Chain]:
        able = (x for x, group in self._group_of.items() if group.target.limits.chains_products)
        return filter(None, (chain_to(unit, self._units, self._readers) for unit in able))

    def _try_chain(self, chain: Chain) -> None:
        """All at once, since no part of it pays by itself."""
        for start in chain.starts:
            self._try_merge(start, chain.product, is_chain=True)
            if (group := self._group_of[start]) is self._group_of[chain.product]:
                self._chained[chain.product] = set(group.members)
                return

    def _try_merge(self, source: Tensor, reader: Tensor, is_chain: bool = False) -> None:
        producer, consumer = self._group_of[source], self._group_of[reader]
        if producer is consumer or (producer, consumer) in self._refused:
            return
        try:
            parts = self._to_merge(producer, consumer, MOST_IN_CHAIN if is_chain else MOST_BETWEEN)
            merged = Group(tuple(unit for part in parts for unit in part.members), consumer.target)
            if not is_chain:
                self._check_members(merged)
            if refusal := self.tried(merged, is_fusion=True)[1].refusal:
                raise Refusal(refusal)
        except Refusal as reason:
            self._refused[producer, consumer] = source, reader, str(reason)
            return
        self._dependencies.merge(parts, merged)
        self._group_of |= dict.fromkeys(merged.members, merged)

    def _to_merge(self, producer: Group, consumer: Group, most_between: int) -> list[Group]:
        """The two, and whatever has to run between them."""
        between = self._dependencies.between(producer, consumer)
        if len(between) > most_between or not all(isinstance(step, Group) for step in between):
            raise Refusal("other work has to run between the two")
        return [producer, *between, consumer]

    def _check_members(self, group: Group) -> None:
        """The refusals that need no kernel to be built."""
        members, sources = set(group.members), self._units.sources
        first = [x for x in group.products if x not in self._chained and _has_matrices(x)]
        if len(first) > 1 + group.target.limits.pairs_products or len({x.numel for x in first}) > 1:
            raise Refusal("products share a kernel only through a softmax, or side by side")
        chained = {unit for product in group.products for unit in self._chained.get(product, ())}
        for product in group.products:
            operands = (members - chained) & sources[product].keys()
            if not all(_is_read_once(operand, product) for operand in operands):
                raise Refusal("a product would compute its operand again for each tile")
        if members & self._units.folded and not all(x.origin.is_frozen for x in members):
            raise Refusal("what follows from frozen weights alone is computed once")
        for costly in (members - chained) & self._units.hoisted:
            is_read_here = not members.isdisjoint(self._readers[costly])
            if is_read_here and not any(x.stage for x in members & sources[costly].keys()):
                raise Refusal("it is costly, and would be computed again for each broadcast")

    def _outputs(self, members: Sequence[Tensor]) -> Iterable[Tensor]:
        inside = set(members)
        return (m for m in members if m in self._roots or not inside.issuperset(self._readers[m]))


def _has_matrices(product: Tensor) -> bool:
    """Or else one factor is a vector, and it is a mere sum."""
    dot = product.stage
    assert isinstance(dot, Dot)
    return bool(dot.left_axes and dot.right_axes)


def _is_read_once(operand: Tensor, product: Tensor) -> bool:
    """As the matrix is, in a product with a vector."""
    assert product.stage
    return operand.numel == volume((*product.axes, *product.stage.over))
