"""The part of a graph that each launch stands for, as Python that needs only torch."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from accel_backend.planning.graph import Operation, Ref, TensorType, is_size
from accel_backend.planning.plan import Cut, Launch, Plan, Variable, evaluate

LONGEST_PATTERN = 8  # operations that a pattern looks back through


class References(dict[Launch, "Reference"]):
    """One for each launch that writes the value of some operation."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.lowered = set(plan.lowered)
        self.order = {launch: place for place, launch in enumerate(plan.launches)}
        self.producers = {v.name: launch for launch in plan.launches for v in launch.outputs}
        for launch in plan.launches:
            if any(variable.holds for variable in launch.outputs):
                self[launch] = Reference(self, launch)

    def covering(self, launch: Launch) -> "Reference":
        """The launch's own reference, or that of a later launch which finishes its work."""
        return self.get(launch) or next(each for each in self.values() if launch in each.launches)


class Reference:
    """The operations between a launch's outputs and the nearest values that eager also has.

    `launches` ends with that launch. Those before it make the inputs that eager never has.
    """

    def __init__(self, references: References, launch: Launch) -> None:
        self.plan, self._graph = references.plan, references.plan.graph
        self._lowered, self._producers = references.lowered, references.producers
        self.outputs = [variable for variable in launch.outputs if variable.holds]
        included = {launch}
        while True:
            self.launches = sorted(included, key=references.order.__getitem__)
            self._find_inputs()
            self._walk()
            needed = {self._producers[v.name] for v in self.inputs if not self._is_free(v)}
            if needed <= included:
                break
            included |= needed

    def source(self, sizes: Sequence[int]) -> str:
        """Defines `reference(*inputs)` at these sizes. It needs the names `torch` and `aten`."""
        inputs = {variable.name: f"in{number}" for number, variable in enumerate(self.inputs)}
        names = {name: name for name in self._computed}
        lines = []
        for given in self._in_order(self._given):
            if is_size(given.type):
                names[given.name] = str(self._graph.evaluate(given.type, sizes))
            elif given.name in self._read:
                names[given.name] = inputs[self._read[given.name].name]
            else:
                names[given.name] = given.name
                zeros = self._zeros(given.type, sizes)
                lines.append(f"{given.name} = {zeros}  # for its shape alone")
        for each in self._in_order(self._computed):
            lines.append(f"{each.name} = {_call(each, names)}")
            if cut := self.plan.cuts.get(each.name):
                lines.append(f"{each.name} = {self._cut(each, cut, sizes)}  # the end in use")
        lines.append(f"return [{', '.join(str(each.holds) for each in self.outputs)}]")
        return "\n    ".join([f"def reference({', '.join(inputs.values())}):", *lines])

    def _in_order(self, names: Iterable[str]) -> list[Operation]:
        return [self._graph[name] for name in sorted(names, key=self._graph.places.__getitem__)]

    def _find_inputs(self) -> None:
        inputs: dict[str, Variable] = {}
        self._own: set[str] = set()
        for launch in self.launches:
            inputs |= {v.name: v for v in launch.inputs if v.name not in self._own}
            self._own |= {variable.name for variable in launch.outputs}
        self.inputs = list(inputs.values())
        self._read = {variable.holds: variable for variable in self.inputs}

    def _walk(self) -> None:
        self._computed: set[str] = set()
        self._given: set[str] = set()
        pending = [variable.holds for variable in self.outputs if variable.holds]
        while pending:
            if self._is_given(name := pending.pop()):
                self._given.add(name)
            elif name not in self._computed:
                self._computed.add(name)
                pending += self._graph[name].sources

    def _is_given(self, name: str) -> bool:
        if name in self._read or name not in self._lowered:
            return True
        # Another launch makes it, and these never read it: a pattern looked through it, or else
        # only its shape matters.
        is_made_elsewhere = name in self._producers and name not in self._own
        return is_made_elsewhere and not self._follows_from_inputs(name)

    def _follows_from_inputs(self, name: str) -> bool:
        names = {name}
        for _ in range(LONGEST_PATTERN):
            names = {s for each in names & self._lowered for s in self._graph[each].sources}
            if names & (self._read.keys() | self._own):
                return True
        return False

    def _is_free(self, variable: Variable) -> bool:
        """Whether the reference and the kernels would agree whatever the variable held."""
        if variable.name not in self._producers:
            return True
        if variable.holds not in self._given:
            return False
        held = self._graph[variable.name]
        return not (held.target is operator.getitem and held.sources[0] in self._computed)

    def _cut(self, operation: Operation, cut: Cut, sizes: Sequence[int]) -> str:
        length, like = evaluate(cut.length, self.plan.domain.bind(sizes)), operation.tensors[0]
        start = (
            0 if cut.is_front else (self._graph.evaluate(like.shape[cut.dim], sizes) or 0) - length
        )
        results = []
        for number, is_padded in enumerate(cut.is_padded):
            whole = f"{operation.name}[{number}]"
            end = f"{whole}.narrow({cut.dim}, {start}, {length})"
            place = f"{cut.dim}, {start}, {start + length}"
            padded = f"torch.zeros_like({whole}).slice_scatter({end}, {place})"
            results.append(padded if is_padded else end)
        return f"[{', '.join(results)}]"

    def _zeros(self, like: TensorType, sizes: Sequence[int]) -> str:
        shape, strides = (
            [self._graph.evaluate(n, sizes) for n in each] for each in (like.shape, like.strides)
        )
        kind = f"dtype={like.dtype}, device={str(like.device)!r}"
        return f"torch.empty_strided({shape}, {strides}, {kind}).zero_()"


def _call(operation: Operation, names: Mapping[str, str]) -> str:
    args = [_literal(arg, names) for arg in operation.args]
    if operation.target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    args += [f"{name}={_literal(arg, names)}" for name, arg in operation.kwargs.items()]
    prefix = "" if str(operation.target).startswith("aten.") else "torch.ops."
    return f"{prefix}{operation.target}({', '.join(args)})"


def _literal(value: Any, names: Mapping[str, str]) -> str:
    if isinstance(value, Ref):
        return names[value.name]
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal(each, names) for each in value)}]"
    return repr(value)
