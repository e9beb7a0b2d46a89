"""Times each kernel and each operator left to eager, in the course of real calls."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from accel_backend.frontend.supply import load_kernels
from accel_backend.planning.graph import Operation
from accel_backend.planning.plan import Call, Launch, Plan
from accel_backend.runtime.division import divided
from accel_backend.runtime.folding import Folding
from accel_backend.runtime.host import Function, Host
from accel_backend.runtime.routine import Routine

FEWEST_CALLS, MOST_CALLS = 2, 21
ENOUGH_SECONDS = 1.0


class Stopwatch:
    def __init__(self) -> None:
        self._functions: dict[Plan, Function] = {}
        self._this_call: dict[Launch | Operation, float] = defaultdict(float)

    def run(self, plan: Plan, sizes: tuple[int, ...], arguments: list[Any]) -> Any:
        if plan not in self._functions:
            self._functions[plan] = self._function(plan)
        return self._functions[plan](arguments, *plan.domain.bind(sizes).values())

    def measure(self, call: Callable[[], object]) -> dict[Launch | Operation, float]:
        """For each step, the median over several calls of the seconds that it takes in one."""
        samples = defaultdict(list)
        deadline = time.perf_counter() + ENOUGH_SECONDS
        for count in range(MOST_CALLS):
            if count >= FEWEST_CALLS and time.perf_counter() > deadline:
                break
            self._this_call.clear()
            call()
            for step, seconds in self._this_call.items():
                samples[step].append(seconds)
        return {step: statistics.median_low(each) for step, each in samples.items()}

    def _function(self, plan: Plan) -> Function:
        """What `frozen` leaves to the first call is not timed."""
        launchers, timed = load_kernels(plan), partial(self._timed, plan)
        whole = Host(plan, launchers, trusts_inputs=False)
        if not (parts := divided(Routine.whole(plan))):
            return whole.function(timed)
        rest = Host(plan, launchers, trusts_inputs=False, routine=parts.each_call)
        return Folding(parts.once, launchers).before(rest.function(timed), whole)

    def _timed(
        self, plan: Plan, step: Launch | Call, function: Callable[..., Any]
    ) -> Callable[..., Any]:
        if isinstance(step, Call) and not step.reason:
            return function
        key = step if isinstance(step, Launch) else plan.graph[step.name]
        gpus = [device for device in plan.graph.devices if device.type == "cuda"]

        def now() -> float:
            for device in gpus:
                torch.cuda.synchronize(device)
            return time.perf_counter()

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = now()
            results = function(*args, **kwargs)
            self._this_call[key] += now() - started
            return results

        return timed
