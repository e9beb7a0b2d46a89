"""The tensors at which a kernel may end. All others are computed wherever they are read."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import networkx as nx

from accel_backend.planning.frozen import is_worth_keeping
from lowering.ir import OPS, Cast, Dot, Map, Read, Tensor
from lowering.ir.dtypes import HALVES
from lowering.sizes import Sizes

MOST_INLINED = 48  # operators that one unit takes in
MOST_REPEATED = 4  # operators of a tensor that each of its users computes for itself
MOST_REPEATED_UNLOADED = 12  # the same, if it is made from small tensors alone
MOST_IN_PRODUCT = 12  # operators of a product's operand, which is computed again for each tile
UNPACKING = 1 / 8  # of an operator
MOST_CHAINED = 3  # lookups in one unit, each of which depends on the last
LARGE = 1 << 16  # elements, beyond which repeating a costly operator is worse than a launch


class Units:
    """The roots, the stages, and what would be wasteful to compute more than once."""

    def __init__(self, roots: Iterable[Tensor], forced: Collection[Tensor], sizes: Sizes) -> None:
        self._sizes = sizes
        self._roots = dict.fromkeys(roots)
        self.order = _dependencies_first(self._roots)
        overwritten = (tensor.overwrites for tensor in self.order)
        self.members = {*self._roots, *forced, *(t for t in overwritten if t and t.body)}
        self.hoisted: set[Tensor] = set()  # costly, and read many times over by a larger tensor
        self.folded: set[Tensor] = set()  # computed once, and read at every call
        self.roundings = _roundings(self.order)  # for a product, the cast that alone reads it
        self.rounded = {cast: x for x, cast in self.roundings.items() if cast in forced}
        self.sources: dict[Tensor, dict[Tensor, None]] = defaultdict(dict)  # units and inputs read
        self._cut_chains_of_lookups()
        self._choose()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self.members

    def _cut_chains_of_lookups(self) -> None:
        """Inlined, each step of `x = x[x]` would double the loads of the one before."""
        chained: dict[Tensor, int] = {}
        for tensor in self.order:
            sources = (r.tensor for r in tensor.reads if not r.tensor.stage)
            before = max((chained[t] for t in sources if t not in self.members), default=0)
            chained[tensor] = before + _looks_up(tensor)
            if chained[tensor] >= MOST_CHAINED and _looks_up(tensor):
                self.members.add(tensor)

    def _choose(self) -> None:
        repeatable = self._repeatable()
        readers: dict[Tensor, dict[Tensor, None]] = defaultdict(dict)  # the units that need it
        taken_in: dict[Tensor, int] = defaultdict(int)
        for tensor in reversed(self.order):
            users = readers.pop(tensor, {})
            if tensor.body is not None and not _is_view(tensor):
                if self._is_costly_broadcast(tensor, users):
                    self.hoisted.add(tensor)
                if self._is_folded(tensor, users):
                    self.folded.add(tensor)
                if (
                    tensor.stage
                    or tensor.is_in_memory
                    or tensor in self.folded
                    or tensor in self.hoisted
                    or (_looks_up(tensor) and any(map(is_total, users)))
                    or (
                        len({user.stage or user for user in users}) > 1 and tensor not in repeatable
                    )
                    or any(taken_in[user] >= MOST_INLINED for user in users)
                    or (any(_is_product(user) for user in users) and not self._is_light(tensor))
                ):
                    self.members.add(tensor)
            ends_here = tensor in self.members or tensor.body is None
            for user in users:
                if ends_here:
                    self.sources[user][tensor] = None
                else:
                    taken_in[user] += not _is_view(tensor)
            for read in tensor.reads:
                readers[read.tensor] |= {tensor: None} if ends_here else users

    def _repeatable(self) -> set[Tensor]:
        """Tensors that a few cheap operators make from small ones, and at most one that is large.

        The large one is an input, or something that a reduction needs in any case.
        """
        reduced = {r.tensor for t in self.order if t.stage and not _is_product(t) for r in t.reads}
        recipes: dict[Tensor, set[Tensor]] = {}  # what is loaded or computed at the full size
        for tensor in self.order:
            if tensor.is_in_memory or tensor in self.rounded or tensor.stage or _is_costly(tensor):
                continue
            recipe = {tensor} if _computes(tensor) else set()
            for source in (read.tensor for read in tensor.reads):
                if not self._is_small(source, tensor):
                    recipe |= recipes.get(source, {source})
            loaded = [t for t in recipe if t is not tensor and t not in recipes]
            most = 1 + MOST_REPEATED if loaded else MOST_REPEATED_UNLOADED
            is_at_hand = all(t.is_in_memory or t in reduced or t in self.rounded for t in loaded)
            if len(recipe) <= most and len(loaded) <= 1 and is_at_hand:
                recipes[tensor] = recipe
        return set(recipes)

    def _is_folded(self, tensor: Tensor, users: Iterable[Tensor]) -> bool:
        is_last = tensor.origin.is_frozen and not all(user.origin.is_frozen for user in users)
        return is_last and is_worth_keeping(tensor, self._sizes)

    def _is_small(self, tensor: Tensor, beside: Tensor) -> bool:
        return 4 * self._sizes.hint(tensor.numel) <= self._sizes.hint(beside.numel)

    def _is_costly_broadcast(self, tensor: Tensor, users: Iterable[Tensor]) -> bool:
        count = self._sizes.hint(tensor.numel)
        if count == 1 or not _is_costly(tensor):
            return False
        return any(self._work(user) >= max(LARGE, 4 * count) for user in users)

    def _work(self, unit: Tensor) -> int:
        passes = (read.tensor.numel for read in unit.reads) if unit.stage else [unit.numel]
        return max(map(self._sizes.hint, passes))

    def _is_light(self, operand: Tensor) -> bool:
        """Whether what is computed at the operand's full size is little, and needs no stage."""
        pending, seen = [operand], set()
        while pending:
            tensor = pending.pop()
            is_small = self._is_small(tensor, operand)
            if tensor in seen or tensor.is_in_memory or tensor in self._roots or is_small:
                continue
            seen.add(tensor)
            if tensor.stage or _is_costly(tensor) or sum(map(_effort, seen)) > MOST_IN_PRODUCT:
                return False
            pending += [read.tensor for read in tensor.reads]
        return True


def _dependencies_first(roots: Iterable[Tensor]) -> list[Tensor]:
    graph, pending = nx.DiGraph(), list(roots)
    graph.add_edges_from(("roots", root) for root in pending)
    while pending:
        tensor = pending.pop()
        for read in tensor.reads:
            pending += [] if read.tensor in graph else [read.tensor]
            graph.add_edge(tensor, read.tensor)
    return list(nx.dfs_postorder_nodes(graph, "roots"))[:-1] if graph else []


def _roundings(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for product in filter(_is_product, (read.tensor for read in tensor.reads)):
            readers[product].append(tensor)
    return {
        product: cast
        for product, (cast, *others) in readers.items()
        if isinstance(cast.body, Cast) and cast.dtype in HALVES and not others
    }


def is_total(tensor: Tensor) -> bool:
    """As a mean loss is. Whatever shares its kernel has no rows left to work on apart."""
    return bool(tensor.stage) and tensor.numel == 1


def _is_view(tensor: Tensor) -> bool:
    return isinstance(tensor.body, Read) and len(tensor.reads) == 1


def _computes(tensor: Tensor) -> bool:
    return bool(tensor.reads) and not _is_view(tensor)


def _effort(tensor: Tensor) -> float:
    """Work on integers counts for less: it unpacks weights that would be far larger in memory."""
    return _computes(tensor) * (1 if tensor.dtype.is_floating_point else UNPACKING)


def _looks_up(tensor: Tensor) -> bool:
    return any(index.lookups for read in tensor.reads for index in read.index)


def _is_costly(tensor: Tensor) -> bool:
    return isinstance(tensor.body, Map) and OPS[tensor.body.op].costly


def _is_product(tensor: Tensor) -> bool:
    return isinstance(tensor.stage, Dot)
