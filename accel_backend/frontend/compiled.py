"""One ATen graph at run time: planned at its first call, and again when sizes leave a plan."""

import logging
import threading
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from accel_backend.errors import BuildError, UnsupportedError
from accel_backend.frontend.strict import check_strict
from accel_backend.frontend.variant import Variant
from accel_backend.options import Options
from accel_backend.planning.graph import Graph
from accel_backend.planning.plan import Check, Launch, Plan
from accel_backend.planning.planner import make_plan
from accel_backend.runtime import Launcher, Runtimes
from accel_backend.tools.report import Report
from accel_backend.torch_compat import has_no_memory, is_profiling

log = logging.getLogger(__name__)

MOST_REMEMBERED_SIZES = 4096
_warned: set[str] = set()


class CompiledGraph:
    """Planning waits for a call: it then sees real sizes, and Dynamo does not wrap its errors."""

    def __init__(self, graph: Graph, options: Options, is_backward: bool = False) -> None:
        self._graph = graph
        self._options = options
        self._is_backward = is_backward
        self._trusts_inputs = not is_backward
        self._read_sizes = graph.size_reader()
        self._variants: list[Variant] = []
        self._has_failed = False
        self._by_sizes: dict[tuple[int, ...], tuple[Variant, tuple[int, ...]]] = {}
        self._lock = threading.RLock()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        sizes = self._read_sizes(args)
        variant, symbols = self._by_sizes.get(sizes) or self._choose(sizes, args)
        if is_profiling():
            return variant.profiled(args, *symbols)
        return variant.function(args, *symbols)

    def _choose(self, sizes: tuple[int, ...], args: list[Any]) -> tuple[Variant, tuple[int, ...]]:
        """Dynamo gives a graph of their own to tensors that are fake, or zero with no memory."""
        if any(hasattr(arg, "fake_device") for arg in args):
            return self._in_eager, ()
        if any(isinstance(arg, torch.Tensor) and has_no_memory(arg) for arg in args):
            self._trusts_inputs = False
        with self._lock:
            if len(self._by_sizes) >= MOST_REMEMBERED_SIZES:
                self._by_sizes.clear()
            if variant := self._variant_for(sizes):
                chosen = variant, tuple(variant.plan.domain.bind(sizes).values())
            else:
                chosen = self._in_eager, ()
            return self._by_sizes.setdefault(sizes, chosen)

    def _variant_for(self, sizes: tuple[int, ...]) -> Variant | None:
        for variant in self._variants:
            if variant.plan.domain.suits(sizes):
                return variant
        if not self._has_failed and (made := self._compile(sizes)):
            self._variants.append(made)
            return made
        return None

    def _compile(self, sizes: tuple[int, ...]) -> Variant | None:
        started, plan = time.perf_counter(), None
        try:
            plan = make_plan(self._graph, sizes, Runtimes(self._options))
            if self._options.strict:
                check_strict(plan)
            planned = time.perf_counter()
            variant = self._variant(plan, load_kernels(plan))
        except BuildError as error:
            self._give_up(error, plan)
            return None
        except UnsupportedError:
            raise
        except Exception as error:  # a bug of accel's should not stop a program that eager can run
            cause = f"an internal error ({type(error).__name__})"
            self._give_up(BuildError(f"{cause}\n{traceback.format_exc()}"), None)
            return None
        self._log(plan, planned - started, time.perf_counter() - planned)
        return variant

    def _variant(self, plan: Plan, launchers: Mapping[Launch, Launcher]) -> Variant:
        on_failure = partial(self._step_failed, plan)
        return Variant(plan, launchers, self._options, self._trusts_inputs, on_failure)

    @cached_property
    def _in_eager(self) -> Variant:
        plan = Plan.in_eager(self._graph)
        return Variant(plan, {}, Options(), True, partial(self._step_failed, plan))

    def _step_failed(self, plan: Plan, step: Launch | Check, error: Exception) -> None:
        """During a call, whose host function goes on in eager unless this raises."""
        if isinstance(step, Check):
            maker = self._graph[str(step.variable.holds)]
            what = "an input is" if maker.kind == "input" else f"{maker.described} gave"
            self._complain(f"{what} {error}", what, error)
            return
        assert isinstance(error, BuildError)
        self._give_up(error, plan, step)
        with self._lock:
            self._variants = [each for each in self._variants if each.plan is not plan]
            self._by_sizes.clear()

    def _give_up(self, error: BuildError, plan: Plan | None, launch: Launch | None = None) -> None:
        """From now on, the sizes that have no plan run in eager."""
        message = str(error)
        if plan and plan.launches:
            named = (each for each in plan.launches if each.name == error.kernel)
            launch = launch or next(named, plan.launches[0])
            message = f"{launch.described} could not be built: {message.rstrip()}"
            if self._options.verify:
                from accel_backend.tools.verify import reproducer_of_build

                message += f"\nTo reproduce this, run {reproducer_of_build(plan, launch)}"
        self._complain(message, str(error).partition("\n")[0], error)
        self._has_failed = True

    def _complain(self, message: str, cause: str, error: Exception) -> None:
        """Raise under `strict`. Otherwise warn, once for each cause unless `verify` is on."""
        if self._options.strict:
            raise UnsupportedError(message) from error
        log.info("a graph runs in eager: %s", message)
        if cause not in _warned or self._options.verify:
            warnings.warn(f"accel is running this graph in eager: {message}", stacklevel=2)
            _warned.add(cause)  # afterwards: where warnings are errors, each one is raised

    def _log(self, plan: Plan, planning: float, building: float) -> None:
        if log.isEnabledFor(logging.INFO):
            kind = "backward" if self._is_backward else "forward"
            message = "%s graph planned in %.2f s and built in %.2f s\n%s"
            log.info(message, kind, planning, building, Report([plan]))
            for launch in plan.launches:
                log.debug("source of %s:\n%s", launch.name, launch.source)


def load_kernels(plan: Plan) -> dict[Launch, Launcher]:
    by_runtime = defaultdict(list)
    for launch in plan.launches:
        by_runtime[launch.runtime].append(launch)
    launchers: dict[Launch, Launcher] = {}
    for runtime, launches in by_runtime.items():
        launchers |= zip(launches, runtime.load([each.program for each in launches]), strict=True)
    return launchers
