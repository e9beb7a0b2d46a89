"""Where a graph's plans come from: this process, the cache, a saved function, or the planner."""

import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import dataclass

from accel_backend.errors import BuildError, UnsupportedError
from accel_backend.frontend import complaints
from accel_backend.frontend.progress import doing
from accel_backend.frontend.strict import check_strict
from accel_backend.options import Options
from accel_backend.planning.graph import Graph
from accel_backend.planning.plan import Launch, Plan
from accel_backend.planning.planner import make_plan
from accel_backend.runtime import Launcher, Runtimes
from accel_backend.storage import codec
from accel_backend.storage.codec import Unstorable
from accel_backend.storage.packages import Package
from accel_backend.storage.plan_cache import Entry, PlanCache
from accel_backend.tools.report import Report
from accel_backend.torch_compat.caches import caches_are_on
from lowering.cached import cached_property

log = logging.getLogger(__name__)

Sizes = tuple[int, ...]


@dataclass(eq=False)
class Built:
    plan: Plan
    launchers: dict[Launch, Launcher]
    stored: Package | None = None

    def package(self) -> Package:
        self.stored = self.stored or Package.of(self.plan)
        return self.stored


class Supply:
    """Outside its bands a plan is still right, so it serves where no better one can be built."""

    def __init__(self, graph: Graph, options: Options, is_backward: bool) -> None:
        self.graph = graph
        self.options = options
        self.is_backward = is_backward
        self.built: list[Built] = []
        self._has_failed = False

    @cached_property
    def text(self) -> str:
        """The graph as it is stored, or `Unstorable`."""
        return codec.dumps(self.graph)

    def for_call(self, sizes: Sizes) -> Built | None:
        """None if these sizes must run in eager."""
        if built := next((each for each in self.built if each.plan.domain.suits(sizes)), None):
            return built
        plan = None
        try:
            if not self._has_failed:
                runtimes = Runtimes(self.options)
                cache = self._cache(runtimes)
                if built := self._without_planning(sizes, runtimes, cache):
                    return built
                started = time.perf_counter()
                plan = self._plan(sizes, runtimes)
                return self._build(plan, cache, started)
        except BuildError as error:
            self.give_up(error, plan)
        except UnsupportedError:
            raise
        except Exception as error:
            self.give_up(complaints.internal_error(error), None)
        return self._nearest(sizes)

    def prepare(self, sizes: Sizes) -> None:
        """Plans and builds ahead of any call, and raises whatever goes wrong."""
        runtimes, started = Runtimes(self.options), time.perf_counter()
        self._build(self._plan(sizes, runtimes), None, started)

    def adopt(self, package: Package, runtimes: Runtimes) -> Built:
        built = Built(*package.unpack(self.graph, runtimes), package)
        self.built.append(built)
        return built

    def give_up(self, error: BuildError, plan: Plan | None, launch: Launch | None = None) -> None:
        """From now on nothing is built, and the plan at fault is not used."""
        complaints.failed_build(error, self.options, plan, launch)
        self._has_failed = True
        self.built = [each for each in self.built if each.plan is not plan]

    def _cache(self, runtimes: Runtimes) -> PlanCache | None:
        with contextlib.suppress(Unstorable):
            if caches_are_on() and not self.options.verify:
                return PlanCache(self.graph, self.text, self.options, runtimes)
        return None

    def _without_planning(
        self, sizes: Sizes, runtimes: Runtimes, cache: PlanCache | None
    ) -> Built | None:
        entries = [e for e in (cache.entries() if cache else ()) if e.package.domain.admits(sizes)]
        entries.sort(key=lambda entry: entry.package.domain.distance(sizes))
        suitable = [entry for entry in entries if entry.package.domain.suits(sizes)]
        chosen: Entry | None = next((entry for entry in suitable if entry.is_tuned), None)
        if not chosen and not all(each.builder() for each in runtimes.of(self.graph.devices)):
            if not suitable and (built := self._nearest(sizes)):
                return built
            chosen = next(iter(suitable + entries), None)
        if not (chosen and cache):
            return None
        built = self.adopt(chosen.package, runtimes)
        cache.keep(chosen.data)
        self._log(built.plan, "loaded from the cache")
        return built

    def _nearest(self, sizes: Sizes) -> Built | None:
        admitting = (each for each in self.built if each.plan.domain.admits(sizes))
        return min(admitting, key=lambda each: each.plan.domain.distance(sizes), default=None)

    def _plan(self, sizes: Sizes, runtimes: Runtimes) -> Plan:
        with doing(f"planning a graph of {len(self.graph.operations):,} operations"):
            plan = make_plan(self.graph, sizes, runtimes)
        if self.options.strict:
            check_strict(plan)
        return plan

    def _build(self, plan: Plan, cache: PlanCache | None, started: float) -> Built:
        planned, count = time.perf_counter(), len({launch.source for launch in plan.launches})
        kernels = "1 kernel" if count == 1 else f"{count} kernels"
        with doing(f"building {kernels}, which later runs will find in its cache"):
            built = Built(plan, load_kernels(plan))
        if cache:
            with contextlib.suppress(Unstorable):
                cache.add(built.package())
        self.built.append(built)
        planning, building = planned - started, time.perf_counter() - planned
        self._log(plan, f"planned in {planning:.2f} s and built in {building:.2f} s")
        return built

    def _log(self, plan: Plan, how: str) -> None:
        if log.isEnabledFor(logging.INFO):
            kind = "backward" if self.is_backward else "forward"
            log.info("%s graph %s\n%s", kind, how, Report([plan]))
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
