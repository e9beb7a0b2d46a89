"""An acyclic graph whose vertices can be merged, in time that depends only on what is between."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import networkx as nx


class Dependencies:
    """Keeps a topological numbering up to date, by the method of Pearce and Kelly."""

    def __init__(self, graph: nx.DiGraph, priority: Callable[[Any], Any]) -> None:
        self.graph = graph
        self._priority = priority
        self._number = {vertex: number for number, vertex in enumerate(self.in_order())}

    def in_order(self) -> list[Any]:
        return list(nx.lexicographical_topological_sort(self.graph, key=self._priority))

    def would_cycle(self, producer: Hashable, consumer: Hashable) -> bool:
        """Whether the consumer also needs the producer by way of something else."""
        between = self._between(producer, self.graph.succ, producer, consumer)
        return any(self.graph.has_edge(vertex, consumer) for vertex in between)

    def merge(self, producer: Hashable, consumer: Hashable, merged: Hashable) -> None:
        before = self._between(consumer, self.graph.pred, producer, consumer)
        after = self._between(producer, self.graph.succ, producer, consumer)
        numbers = sorted(self._number[v] for v in (*before, producer, consumer, *after))
        del numbers[len(before)]
        self._number |= zip((*before, merged, *after), numbers, strict=True)
        self.graph.add_node(merged)
        for old in (producer, consumer):
            self.graph.add_edges_from(
                [(v, merged) for v in self.graph.pred[old] if v is not merged]
            )
            self.graph.add_edges_from(
                [(merged, v) for v in self.graph.succ[old] if v is not merged]
            )
        self.graph.remove_nodes_from((producer, consumer))

    def _between(
        self, start: Hashable, neighbours: Any, first: Hashable, last: Hashable
    ) -> list[Hashable]:
        """What `start` reaches among the vertices numbered between the two, in order."""
        span = range(self._number[first] + 1, self._number[last])

        def inside(vertex: Hashable) -> Iterable[Hashable]:
            return (v for v in neighbours[vertex] if self._number[v] in span)

        reached = (found for _, found in nx.generic_bfs_edges(self.graph, start, inside))
        return sorted(reached, key=self._number.__getitem__)
