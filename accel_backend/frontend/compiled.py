"""One ATen graph at run time: each call goes to the plan for its sizes."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from accel_backend.errors import BuildError
from accel_backend.frontend import complaints
from accel_backend.frontend.supply import Built, Supply
from accel_backend.frontend.variant import Variant
from accel_backend.options import Options
from accel_backend.planning.graph import Graph
from accel_backend.planning.plan import Check, Launch, Plan
from accel_backend.storage import codec
from accel_backend.torch_compat import has_no_memory, is_profiling
from accel_backend.torch_compat.caches import CacheableGraph, NotCacheable
from accel_backend.torch_compat.direct_calls import Writes, offer
from lowering.cached import cached_property

MOST_REMEMBERED_SIZES = 4096


class CompiledGraph(CacheableGraph):
    """Planning waits for a call: it then sees real sizes, and Dynamo does not wrap its errors."""

    def __init__(self, graph: Graph, options: Options, is_backward: bool = False) -> None:
        super().__init__()
        self.supply = Supply(graph, options, is_backward)
        self.writes: Writes | None = None
        self._trusts_inputs = not is_backward
        self._read_sizes = graph.size_reader()
        self._variants: dict[Built, Variant] = {}
        self._by_sizes: dict[tuple[int, ...], tuple[Variant, tuple[int, ...]]] = {}
        self._lock = threading.RLock()
        self._subgraphs = [_Subgraph(each, options, is_backward) for each in graph.subgraphs]

    def family(self) -> Iterator["CompiledGraph"]:
        """Itself and then, depth first, its subgraphs."""
        yield self
        for each in self._subgraphs:
            yield from each.compiled.family()

    def __call__(self, args: Any) -> Sequence[Any]:
        args += self._subgraphs
        sizes = self._read_sizes(args)
        variant, symbols = self._by_sizes.get(sizes) or self._choose(sizes, args)
        if is_profiling():
            return variant.profiled(args, *symbols)
        return variant.function(args, *symbols)

    def __reduce__(self) -> tuple[Any, ...]:
        """For AOTAutograd's cache, which holds the graph. Its plans have a cache of their own."""
        try:
            supply = self.supply
            return _restored, (supply.text, supply.options, supply.is_backward, self.writes)
        except codec.Unstorable as error:
            raise NotCacheable(str(error)) from error

    def _choose(self, sizes: tuple[int, ...], args: list[Any]) -> tuple[Variant, tuple[int, ...]]:
        """Dynamo gives a graph of their own to tensors that are fake, or zero with no memory."""
        if any(hasattr(arg, "fake_device") for arg in args):
            return self._in_eager, ()
        if any(isinstance(arg, torch.Tensor) and has_no_memory(arg) for arg in args):
            self._trusts_inputs = False
        with self._lock:
            if len(self._by_sizes) >= MOST_REMEMBERED_SIZES:
                self._by_sizes.clear()
            chosen = None
            if built := self.supply.for_call(sizes):
                try:
                    chosen = self._variant(built), tuple(built.plan.domain.bind(sizes).values())
                except Exception as error:
                    self.supply.give_up(complaints.internal_error(error), built.plan)
            return self._by_sizes.setdefault(sizes, chosen or (self._in_eager, ()))

    def _variant(self, built: Built) -> Variant:
        if built not in self._variants:
            plan, options = built.plan, self.supply.options
            on_failure = partial(self._step_failed, plan)
            variant = Variant(plan, built.launchers, options, self._trusts_inputs, on_failure)
            self._variants[built] = variant
        return self._variants[built]

    @cached_property
    def _in_eager(self) -> Variant:
        plan = Plan.in_eager(self.supply.graph)
        return Variant(plan, {}, Options(), True, partial(self._step_failed, plan))

    def _step_failed(self, plan: Plan, step: Launch | Check, error: Exception) -> None:
        """During a call, whose host function goes on in eager unless this raises."""
        if isinstance(step, Check):
            complaints.failed_check(error, self.supply.options, plan, step)
            return
        assert isinstance(error, BuildError)
        with self._lock:
            self.supply.give_up(error, plan, step)
            self._by_sizes.clear()


class _Subgraph:
    """A branch or a loop's body. No guard has looked at its inputs."""

    def __init__(self, graph: Graph, options: Options, is_backward: bool) -> None:
        self.compiled = CompiledGraph(graph, options, is_backward)
        self.compiled._trusts_inputs = False

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return self.compiled([*operands])


def _restored(
    text: str, options: Options, is_backward: bool, writes: Writes | None = None
) -> CompiledGraph:
    compiled = CompiledGraph(codec.loads(text), options, is_backward)
    compiled.supply.text, compiled.writes = text, writes
    offer(compiled, writes)
    return compiled
