"""One ATen graph at run time: planned at its first call, and again when sizes leave a plan."""

import logging
import threading
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from accel_backend.errors import BuildError, UnsupportedError
from accel_backend.options import Options
from accel_backend.planning.plan import Launch, Plan, make_plan
from accel_backend.planning.symbols import SizeArguments, Symbols
from accel_backend.runtime import Launcher, Runtimes
from accel_backend.runtime.cuda_graphs import replayed
from accel_backend.runtime.host import host_function
from accel_backend.tools.report import Report, check_strict, described

log = logging.getLogger(__name__)

MOST_REMEMBERED_SIZES = 4096
Function = Callable[..., Sequence[Any]]
_warned: set[str] = set()


class CompiledGraph:
    """Planning waits for a call: it then sees real sizes, and Dynamo does not wrap its errors."""

    def __init__(self, module: GraphModule, options: Options, is_backward: bool = False) -> None:
        self._module = module
        self._options = options
        self._is_backward = is_backward
        self._arguments = SizeArguments(module.graph)
        self._variants: list[tuple[Callable[..., tuple[int, ...] | None], Function]] = []
        self._by_sizes: dict[tuple[int, ...], tuple[Function, tuple[int, ...]]] = {}
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        sizes = self._arguments.read(args)
        if not (chosen := self._by_sizes.get(sizes)):
            if any(map(_is_fake, args)):
                return self._module.forward(*args)
            chosen = self._choose(sizes)
        function, symbols = chosen
        return function(args, *symbols)

    def _choose(self, sizes: tuple[int, ...]) -> tuple[Function, tuple[int, ...]]:
        with self._lock:
            if len(self._by_sizes) >= MOST_REMEMBERED_SIZES:
                self._by_sizes.clear()
            for bind, function in self._variants:
                if (symbols := bind(sizes)) is not None:
                    return self._by_sizes.setdefault(sizes, (function, symbols))
            self._variants.append(self._compile(sizes))
        return self._choose(sizes)

    def _compile(self, sizes: tuple[int, ...]) -> tuple[Callable[..., Any], Function]:
        started = time.perf_counter()
        symbols, plan = Symbols(self._arguments, sizes), None
        try:
            plan = make_plan(self._module.graph, symbols, Runtimes(self._options))
            if self._options.strict:
                check_strict(plan)
            planned = time.perf_counter()
            function = self._host_function(plan, load_kernels(plan))
        except BuildError as error:
            self._report(error, plan)
            return self._in_eager()
        except UnsupportedError:
            raise
        except Exception as error:  # a bug of accel's should not stop a program that eager can run
            cause = f"an internal error ({type(error).__name__})"
            self._report(BuildError(f"{cause}\n{traceback.format_exc()}"), None)
            return self._in_eager()
        self._log(plan, planned - started, time.perf_counter() - planned)
        return symbols.binder(), function

    def _in_eager(self) -> tuple[Callable[..., Any], Function]:
        return (lambda _: ()), lambda args: self._module.forward(*args)

    def _host_function(self, plan: Plan, launchers: dict[Launch, Launcher]) -> Function:
        trusts_inputs = not self._is_backward
        if not self._options.verify:
            function = host_function(self._module, plan, launchers, trusts_inputs)
            return replayed(function, plan) if self._options.cuda_graphs else function
        from accel_backend.tools.verify import Verifier

        verifier = Verifier(plan)
        checked = verifier.launchers(launchers)
        return verifier.function(host_function(self._module, plan, checked, trusts_inputs))

    def _log(self, plan: Plan, planning: float, building: float) -> None:
        if log.isEnabledFor(logging.INFO):
            kind = "backward" if self._is_backward else "forward"
            message = "%s graph planned in %.2f s and built in %.2f s\n%s"
            log.info(message, kind, planning, building, Report([plan]))
            for program in (launch.program for launch in plan.launches):
                log.debug("source of %s:\n%s", program.name, program.source)

    def _report(self, error: BuildError, plan: Plan | None) -> None:
        """Raise under `strict`. Otherwise warn, once for each cause unless `verify` is on."""
        message, cause = str(error), str(error).partition("\n")[0]
        if plan and plan.launches:
            named = (each for each in plan.launches if each.program.name == error.kernel)
            launch = next(named, plan.launches[0])
            message = f"{described(launch)} could not be built: {message.rstrip()}"
            if self._options.verify:
                from accel_backend.tools.verify import reproducer_of_build

                message += f"\nTo reproduce this, run {reproducer_of_build(plan, launch)}"
        if self._options.strict:
            raise UnsupportedError(message) from error
        log.info("a graph runs in eager: %s", message)
        if cause not in _warned or self._options.verify:
            warnings.warn(f"accel is running this graph in eager: {message}", stacklevel=2)
            _warned.add(cause)  # afterwards: where warnings are errors, each one is raised


def _is_fake(argument: Any) -> bool:
    """A tensor with no memory. Dynamo gives such arguments graphs of their own."""
    return hasattr(argument, "fake_device")


def load_kernels(plan: Plan) -> dict[Launch, Launcher]:
    by_runtime = defaultdict(list)
    for launch in plan.launches:
        by_runtime[launch.runtime].append(launch)
    launchers: dict[Launch, Launcher] = {}
    for runtime, launches in by_runtime.items():
        launchers |= zip(launches, runtime.load([each.program for each in launches]), strict=True)
    return launchers
