"""`explain`: what accel would do with a function, and on request where its time goes."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from accel_backend.errors import BuildError, UnsupportedError
from accel_backend.frontend.strict import check_strict
from accel_backend.frontend.user_rules import all_decompositions
from accel_backend.options import Options
from accel_backend.planning.graph import Graph, Operation
from accel_backend.planning.plan import Call, Launch, Plan
from accel_backend.planning.planner import captured, make_plan
from accel_backend.planning.subgraphs import traced_family
from accel_backend.runtime import Runtimes
from accel_backend.runtime.checks import NotAsTraced
from accel_backend.runtime.host import Function, Host
from accel_backend.tools.report import GraphBreak, Observations, Report
from accel_backend.tools.timing import Stopwatch
from accel_backend.torch_compat.tracing import (
    GraphFunction,
    compiled_apart,
    graph_breaks,
    through_aot_autograd,
)
from accel_backend.torch_compat.weights import weights_of

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Run `fn(*args, **kwargs)` in eager, and report how its graphs would be compiled.

    Two more keywords are `explain`'s own, unless `fn` has a parameter of that name. `dynamic` is
    as in `torch.compile`. `timed=True` builds the kernels and times them over several calls.
    """
    dynamic, timed = (_own_keyword(name, fn, kwargs) for name in ("dynamic", "timed"))
    parsed = Options.parse(options)
    recorder = _Recorder(parsed, Stopwatch() if timed else None)
    try:
        with compiled_apart(fn, recorder.backend, dynamic) as traced, graph_breaks() as breaks:
            call = partial(traced, *args, **kwargs)
            call()
            seconds = recorder.stopwatch.measure(call) if recorder.stopwatch else {}
    except (BuildError, NotAsTraced) as error:
        raise UnsupportedError(f"the kernels cannot be timed: {error}") from error
    recorder.plan_branches_not_taken()
    for plan in recorder.plans if parsed.strict else ():
        check_strict(plan)
    found = [GraphBreak(*each) for each in dict.fromkeys(breaks)]
    seen = Observations(recorder.ranges, seconds, found, recorder.plan_backward)
    return Report(recorder.plans, seen)


def _own_keyword(name: str, fn: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    with contextlib.suppress(TypeError, ValueError):  # a builtin may have no signature
        if name in inspect.signature(getattr(fn, "forward", fn)).parameters:
            return False
    value = kwargs.pop(name, False)
    if not isinstance(value, bool | None):
        raise TypeError(f"explain's {name!r} takes True or False, not {value!r}")
    return value


class _Recorder:
    """A backend that plans each graph as it is called."""

    def __init__(self, options: Options, stopwatch: Stopwatch | None) -> None:
        self.plans: list[Plan] = []
        self.ranges: dict[Operation, range] = {}
        self.stopwatch = stopwatch
        self._options = options
        self._runtimes = Runtimes(options)
        # The graphs that have not been called, with their traced sizes.
        self._branches: dict[Graph, tuple[int, ...]] = {}
        self._backward: dict[Graph, tuple[int, ...]] = {}
        self._in_eager: dict[Graph, Function] = {}

    def backend(self, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        backward = partial(self._compile, is_backward=True)
        frozen = weights_of(module, example_inputs) if self._options.frozen else ()
        return through_aot_autograd(
            module,
            example_inputs,
            self._compile,
            backward,
            all_decompositions(self._options),
            frozen,
        )

    def plan_branches_not_taken(self) -> None:
        self.plans += [make_plan(g, sizes, self._runtimes) for g, sizes in self._branches.items()]

    def plan_backward(self) -> list[Plan]:
        return [
            make_plan(g, sizes, self._runtimes) for g, sizes in reversed(self._backward.items())
        ]

    def _compile(self, module: GraphModule, is_backward: bool = False) -> GraphFunction:
        graph = captured(module)
        uncalled = self._backward if is_backward else self._branches
        for member, traced in traced_family(module, graph):
            if is_backward or member is not graph:
                uncalled[member] = tuple(size.example for size in traced)
        return partial(self._run, graph)

    def _run_subgraph(self, graph: Graph, *operands: Any) -> Any:
        return self._run(graph, [*operands])

    def _run(self, graph: Graph, arguments: list[Any]) -> Any:
        self._branches.pop(graph, None)
        self._backward.pop(graph, None)
        arguments += [partial(self._run_subgraph, each) for each in graph.subgraphs]
        sizes = graph.size_reader()(arguments)
        plan = next((p for p in self.plans if p.graph is graph and p.domain.suits(sizes)), None)
        if not plan:
            self.plans.append(plan := make_plan(graph, sizes, self._runtimes))
            for operation, argument in zip(graph.inputs, arguments, strict=True):
                self._note_range(operation, argument)
        if self.stopwatch:
            return self.stopwatch.run(plan, sizes, arguments)
        if graph not in self._in_eager:
            host = Host(Plan.in_eager(graph), {}, trusts_inputs=True)
            self._in_eager[graph] = host.function(partial(self._watched, graph))
        return self._in_eager[graph](arguments)

    def _watched(
        self, graph: Graph, step: Launch | Call, function: Callable[..., Any]
    ) -> Callable[..., Any]:
        operation = graph[step.name]

        def call(*args: Any, **kwargs: Any) -> Any:
            self._note_range(operation, result := function(*args, **kwargs))
            return result

        return call

    def _note_range(self, operation: Operation, value: Any) -> None:
        """What an integer tensor spans, so that saved kernels make up valid indices."""
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta
        if is_plain and value.layout == torch.strided and value.dtype in _INTEGERS:
            distinct = value[tuple(slice(None if stride else 1) for stride in value.stride())]
            if distinct.numel():
                self.ranges[operation] = range(int(distinct.min()), int(distinct.max()) + 1)
