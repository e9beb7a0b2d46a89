"""The work on a wide matrix of scores, from the product that makes it to the last that reads it."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from accel_backend.planning.alignment import Alignment, alignment, summed
from accel_backend.planning.editing import example, is_tensor, reached, shape_of


@dataclass
class Region:
    """Operators that can be done a block of rows at a time. None of their results is wide."""

    scores: Node
    dims: dict[Node, int | None] = field(default_factory=dict)  # None for a sum over the blocks
    operands: dict[Node, Alignment] = field(default_factory=dict)

    @property
    def members(self) -> list[Node]:
        return sorted(self.dims)

    @property
    def results(self) -> list[Node]:
        return [node for node in self.members if not node.users.keys() <= self.dims.keys()]

    def is_wide(self, node: Node) -> bool:
        if not is_tensor(node) or self.dims.get(node, 0) is None:
            return False
        return 2 * example(node.meta["val"].numel()) >= example(self.scores.meta["val"].numel())


def region_of(scores: Node, among: Container[Node]) -> Region | None:
    """Along the first dimension that allows one. Only users `among` these nodes count."""
    for dim in range(len(shape_of(scores)) - 1):
        region = Region(scores)
        if _add(region, scores, dim, alignment(scores, dim)) and _grow(region, among):
            return region
    return None


def _grow(region: Region, among: Container[Node]) -> bool:
    while wanted := sorted({*_readers(region, among)} or _between(region)):
        if not _follow(region, wanted[0]):
            return False
    for node in reversed(region.scores.graph.nodes):
        if node not in region.dims and node.users and region.is_wide(node):
            _take_in(region, node)
    return all(
        region.dims[source] == region.operands[node].get(source, -1)
        for node in region.dims
        for source in node.all_input_nodes
        if source in region.dims
    )


def _readers(region: Region, among: Container[Node]) -> Iterator[Node]:
    for node in filter(region.is_wide, region.dims):
        yield from (user for user in node.users if user in among and user not in region.dims)


def _between(region: Region) -> set[Node]:
    after = reached(region.dims, lambda node: node.users)
    return (after & reached(region.dims, lambda node: node.all_input_nodes)) - region.dims.keys()


def _follow(region: Region, node: Node) -> bool:
    """Adds a node, cut as one of its operands is."""
    operand = next((each for each in node.all_input_nodes if each in region.dims), None)
    if not operand or (cut := region.dims[operand]) is None or not is_tensor(node):
        return False
    for dim in range(len(shape_of(node))):
        if (operands := alignment(node, dim)) and operands.get(operand) == cut:
            return _add(region, node, dim, operands)
    return _add(region, node, None, summed(node, operand, cut))


def _take_in(region: Region, node: Node) -> None:
    """A wide operand that only the region reads need not be made whole either."""
    dim, *others = {region.operands.get(user, {}).get(node) for user in node.users}
    if dim is not None and not others:
        _add(region, node, dim, alignment(node, dim))


def _add(region: Region, node: Node, dim: int | None, operands: Alignment | None) -> bool:
    if operands is not None:
        region.dims[node], region.operands[node] = dim, operands
    return operands is not None
