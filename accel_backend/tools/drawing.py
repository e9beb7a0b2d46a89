"""Lays out an acyclic graph in layers, from the top down, with no edge crossing a box."""

import statistics
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx

BOX_HEIGHT = 40
LAYER_HEIGHT = 68
GAP = 14
SWEEPS = 4


@dataclass(frozen=True)
class Drawing:
    corners: dict[Hashable, tuple[int, int]]  # the top left of each box
    paths: list[str]  # SVG path data, one for each edge
    width: int
    height: int


@dataclass(frozen=True)
class _Lane:
    """Where the edges from one box pass through a layer."""

    source: Hashable
    layer: int


def draw(graph: nx.DiGraph, widths: Mapping[Hashable, int]) -> Drawing:
    layer_of = _layers(graph)
    routes = [
        [source, *(_Lane(source, n) for n in range(layer_of[source] + 1, layer_of[user])), user]
        for source, user in graph.edges
    ]
    routed = nx.DiGraph()
    routed.add_nodes_from(graph)
    routed.add_edges_from(step for route in routes for step in pairwise(route))
    layer_of |= {lane: lane.layer for lane in routed if isinstance(lane, _Lane)}
    centre = _centres(routed, layer_of, widths)
    top = {item: GAP + LAYER_HEIGHT * layer for item, layer in layer_of.items()}

    def path(route: list[Hashable]) -> str:
        data = f"M{centre[route[0]]} {top[route[0]] + BOX_HEIGHT}"
        for above, below in pairwise(route):
            middle = top[below] - (LAYER_HEIGHT - BOX_HEIGHT) // 2
            data += (
                f"C{centre[above]} {middle} {centre[below]} {middle} {centre[below]} {top[below]}"
            )
            data += f"v{BOX_HEIGHT}" if isinstance(below, _Lane) else ""
        return data

    return Drawing(
        {box: (centre[box] - widths[box] // 2, top[box]) for box in graph},
        list(map(path, routes)),
        max((centre[item] + widths.get(item, 0) // 2 for item in routed), default=0) + GAP,
        max(top.values(), default=0) + BOX_HEIGHT + GAP,
    )


def _layers(graph: nx.DiGraph) -> dict[Hashable, int]:
    """Each box as early as it can be, but an input just above its first user."""
    layer_of = {
        box: n for n, boxes in enumerate(nx.topological_generations(graph)) for box in boxes
    }
    for box in graph:
        if not graph.pred[box] and graph.succ[box]:
            layer_of[box] = min(layer_of[user] for user in graph.succ[box]) - 1
    return layer_of


def _centres(
    routed: nx.DiGraph, layer_of: Mapping[Hashable, int], widths: Mapping[Hashable, int]
) -> dict[Hashable, int]:
    """Sweep down and up, ordering each layer by where its neighbours are, and centre the layers."""
    layers: list[list[Hashable]] = [[] for _ in set(layer_of.values())]
    for item in routed:
        layers[layer_of[item]].append(item)
    spans = [sum(widths.get(item, 0) + GAP for item in layer) for layer in layers]
    widest, centre = max(spans, default=0), dict.fromkeys(routed, 0)
    for sweep in range(SWEEPS):
        neighbours, direction = (routed.succ, -1) if sweep % 2 else (routed.pred, 1)
        for layer, span in list(zip(layers, spans))[::direction]:
            pull = {i: statistics.fmean(centre[n] for n in neighbours[i] or [i]) for i in layer}
            left = GAP + (widest - span) // 2
            for item in sorted(layer, key=pull.__getitem__):
                centre[item] = left + widths.get(item, 0) // 2
                left += widths.get(item, 0) + GAP
    return centre
