"""The partitioned graph as one HTML page, with no script and nothing to fetch."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import networkx as nx

from accel_backend.planning.graph import Operation, TensorType
from accel_backend.planning.plan import LIBRARY, Call, Check, Launch, Plan, Source, Variable
from accel_backend.tools.drawing import BOX_HEIGHT, draw
from lowering.ir.dtypes import NAMES
from lowering.templates import environment

CHARACTER_WIDTH = 7.3  # pixels, in the page's 12-pixel monospace


@dataclass(frozen=True, eq=False)
class Box:
    kind: str  # kernel, library, fallback or tensor
    title: str
    subtitle: str
    facts: dict[str, list[str]] = field(default_factory=dict)
    source: str = ""

    @property
    def width(self) -> int:
        return round(CHARACTER_WIDTH * max(len(self.title), len(self.subtitle))) + 20


def page(summary: Sequence[str], plans: Sequence[Plan], files: Mapping[Launch, str]) -> str:
    graphs = [_Boxes(plan, files).graph for plan in plans]
    template = environment(__package__, autoescape=True).get_template("report.html.jinja")
    return template.render(
        summary=summary,
        drawings=[draw(graph, {box: box.width for box in graph}) for graph in graphs],
        numbers={box: n for n, box in enumerate(box for graph in graphs for box in graph)},
        box_height=BOX_HEIGHT,
    )


class _Boxes:
    """A box for each input, launch, eager operator and result. Edges pass through views."""

    def __init__(self, plan: Plan, files: Mapping[Launch, str]) -> None:
        self.graph = nx.DiGraph()
        self._files = files
        self._makers: dict[str, list[Box]] = defaultdict(list)  # of each operation and variable
        self._refused: dict[Source, list[str]] = defaultdict(list)
        for why in plan.refused_fusions:
            self._refused[why.producer].append(f"with {why.consumer.op}: {why.reason}")
        for given in plan.graph.inputs:
            self._input(given)
        for each in plan.steps:
            if isinstance(each, Launch):
                read, written = ([x.name for x in xs] for xs in (each.inputs, each.outputs))
                self._add(self._kernel(each), read, written)
            elif isinstance(each, Check):
                self._makers[each.variable.name] = self._makers[str(each.variable.holds)]
            elif isinstance(each, Call):
                self._call(plan, plan.graph[each.name], each.reason)

    def _input(self, operation: Operation) -> None:
        if isinstance(operation.type, TensorType):
            self._makers[operation.name] = [Box("tensor", "input", _type(operation.type))]

    def _call(self, plan: Plan, operation: Operation, reason: str) -> None:
        if reason:
            self._add(_eager(operation, reason), operation.sources, [operation.name])
        elif operation.kind == "constant":
            self._input(operation)
        elif operation.kind == "output":
            for name in operation.sources:
                if isinstance(result := plan.graph[name].type, TensorType):
                    self._add(Box("tensor", "result", _type(result)), [name], [])
        elif operation.tensors:
            self._makers[operation.name] = self._made(operation.sources)

    def _add(self, box: Box, read: Sequence[str], written: Sequence[str]) -> None:
        self.graph.add_node(box)
        self.graph.add_edges_from((maker, box) for maker in self._made(read))
        self._makers |= {name: [box] for name in written}

    def _made(self, names: Sequence[str]) -> list[Box]:
        return [box for name in names for box in self._makers[name]]

    def _kernel(self, launch: Launch) -> Box:
        facts = {
            "operators": [", ".join(launch.ops)],
            "from": _lines(launch.origins),
            "writes": [", ".join(map(_type, launch.outputs))],
            "not fused": [why for origin in launch.origins for why in self._refused[origin]],
            "file": [self._files[launch]],
        }
        return Box("kernel", launch.name, f"{launch.target}, {launch.kind}", facts, launch.source)


def _eager(operation: Operation, reason: str) -> Box:
    facts = {"reason": [reason], "from": _lines([operation])}
    kind = "library" if reason == LIBRARY else "fallback"
    return Box(kind, operation.op, os.path.basename(operation.location) or kind, facts)


def _type(x: TensorType | Variable) -> str:
    return f"{NAMES.get(x.dtype, x.dtype)}[{', '.join(map(str, x.shape))}]"


def _lines(places: Iterable[Source | Operation]) -> list[str]:
    return [f"{each.location}  {each.code}" for each in places if each.location]
