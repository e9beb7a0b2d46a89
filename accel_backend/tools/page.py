"""The partitioned graph as one HTML page, with no script and nothing to fetch."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import torch
from torch.fx import Node

from accel_backend.planning.plan import LIBRARY, Launch, Plan
from accel_backend.tools.drawing import BOX_HEIGHT, draw
from accel_backend.tools.scripts import TEMPLATES
from accel_backend.torch_compat import op_name, user_line
from lowering.ir import Buffer, Origin
from lowering.ir.dtypes import NAMES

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
    return TEMPLATES.get_template("report.html.jinja").render(
        summary=summary,
        drawings=[draw(graph, {box: box.width for box in graph}) for graph in graphs],
        numbers={box: n for n, box in enumerate(box for graph in graphs for box in graph)},
        box_height=BOX_HEIGHT,
    )


class _Boxes:
    """A box for each input, launch, eager operator and result. Edges pass through views."""

    def __init__(self, plan: Plan, files: Mapping[Launch, str]) -> None:
        self.graph = nx.DiGraph()
        self._plan = plan
        self._files = files
        self._makers: dict[Hashable, list[Box]] = defaultdict(list)  # of each node and buffer
        self._refused: dict[Origin, list[str]] = defaultdict(list)
        for why in plan.refused_fusions:
            self._refused[why.producer].append(f"with {why.consumer.op}: {why.reason}")
        reasons = dict(plan.eager_operators())
        for step in sorted(plan.steps, key=lambda step: getattr(step, "op", None) == "output"):
            if isinstance(step, Launch):
                kernel = step.program.kernel
                self._add(self._kernel(step), self._made(kernel.inputs), kernel.outputs)
            elif step in reasons:
                self._add(_eager(step, reasons[step]), self._made(step.all_input_nodes), [step])
            elif step.op == "output":
                for result in filter(_is_tensor, step.all_input_nodes):
                    self._add(self._tensor("result", result), self._made([result]), [])
            elif step.op in ("placeholder", "get_attr") and _is_tensor(step):
                self._makers[step] = [self._tensor("input", step)]
            elif _is_tensor(step) or isinstance(step.meta.get("val"), list | tuple):
                self._makers[step] = self._made(step.all_input_nodes)

    def _add(self, box: Box, makers: Sequence[Box], made: Sequence[Node | Buffer]) -> None:
        self.graph.add_node(box)
        self.graph.add_edges_from((maker, box) for maker in makers)
        self._makers |= {each: [box] for each in made}

    def _made(self, values: Sequence[Any]) -> list[Box]:
        roots, sources = self._plan.demand.roots, self._plan.sources
        held = (roots[each].buffer if each in roots else sources.get(each, each) for each in values)
        return [box for each in held for box in self._makers[each]]

    def _kernel(self, launch: Launch) -> Box:
        program, origins = launch.program, launch.program.kernel.origins
        facts = {
            "operators": [", ".join(program.kernel.ops)],
            "from": list(
                _lines((each.location, each.code) for each in origins if not each.is_view)
            ),
            "writes": [", ".join(self._type(b.dtype, b.shape) for b in program.kernel.outputs)],
            "not fused": [why for origin in origins for why in self._refused[origin]],
            "file": [self._files[launch]],
        }
        subtitle = f"{launch.runtime.target.name}, {program.schedule.kind}"
        return Box("kernel", program.name, subtitle, facts, program.source)

    def _tensor(self, role: str, node: Node) -> Box:
        example = node.meta["val"]
        return Box("tensor", role, self._type(example.dtype, example.shape))

    def _type(self, dtype: torch.dtype, shape: Sequence[Any]) -> str:
        return f"{NAMES.get(dtype, dtype)}[{', '.join(map(str, shape))}]"


def _eager(node: Node, reason: str) -> Box:
    location, code = user_line(node)
    facts = {"reason": [reason], "from": list(_lines(iter([(location, code)])))}
    kind = "library" if reason == LIBRARY else "fallback"
    return Box(kind, op_name(node), os.path.basename(location) or kind, facts)


def _lines(places: Iterator[tuple[str, str]]) -> Iterator[str]:
    return (f"{location}  {code}" for location, code in dict.fromkeys(places) if location)


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)
