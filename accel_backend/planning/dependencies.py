"""An acyclic graph whose vertices can be merged, in time that depends only on what is between."""

from collections.abc import Callable, Hashable, Iterable, Sequence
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

    def between(self, producer: Hashable, consumer: Hashable) -> list[Any]:
        """The vertices on the paths from the one to the other, in order."""
        before = set(self._reached(consumer, self.graph.pred, producer, consumer))
        after = self._reached(producer, self.graph.succ, producer, consumer) if before else ()
        return [vertex for vertex in after if vertex in before]

    def merge(self, parts: Sequence[Hashable], merged: Hashable) -> None:
        """The parts are two vertices and all that is between them, in order."""
        first, last = parts[0], parts[-1]
        before, after = (
            [v for v in self._reached(start, neighbours, first, last) if v not in parts]
            for start, neighbours in ((last, self.graph.pred), (first, self.graph.succ))
        )
        numbers = sorted(self._number[v] for v in (*before, *parts, *after))
        del numbers[len(before) : len(before) + len(parts) - 1]
        self._number |= zip((*before, merged, *after), numbers, strict=True)
        edges = [(v, merged) for part in parts for v in self.graph.pred[part] if v not in parts]
        edges += [(merged, v) for part in parts for v in self.graph.succ[part] if v not in parts]
        self.graph.remove_nodes_from(parts)
        self.graph.add_node(merged)
        self.graph.add_edges_from(edges)

    def _reached(
        self, start: Hashable, neighbours: Any, first: Hashable, last: Hashable
    ) -> list[Hashable]:
        """What `start` reaches among the vertices numbered between the two, in order."""
        span = range(self._number[first] + 1, self._number[last])

        def inside(vertex: Hashable) -> Iterable[Hashable]:
            return (v for v in neighbours[vertex] if self._number[v] in span)

        reached = (found for _, found in nx.generic_bfs_edges(self.graph, start, inside))
        return sorted(reached, key=self._number.__getitem__)
