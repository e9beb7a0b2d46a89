"""Runs a function compiled and in eager, compares the two, and proves that kernels did the work."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import torch

import accel_backend
from accel_backend.frontend import supply
from accel_backend.runtime import Runtimes
from accel_backend.runtime.runs import NativeLauncher
from accel_backend.tools.report import Report
from tests.casekit import StableTopk, difference, fresh, observe
from tests.interpreted import InterpretedRuntime

# Besides the real targets: the IR interpreter, with kernels whole or split wherever they can be.
INTERPRETED = {"ir": 1, "loops": 3}


@dataclass
class Trace:
    """The plans that were loaded, and the launches that ran."""

    plans: list = field(default_factory=list)
    ran: list = field(default_factory=list)
    runs: list = field(default_factory=list)  # of launches that shared a native call

    @property
    def report(self):
        return Report(self.plans)

    @property
    def fallbacks(self):
        return [fallback.op for fallback in self.report.fallbacks]


@dataclass
class RecordingInRuns(NativeLauncher):
    alone: object
    launcher: NativeLauncher
    trace: Trace

    def __call__(self, *args):
        return self.alone(*args)

    def joined(self, run, launchers):
        joined = self.launcher.joined(
            run, {each: launchers[each].launcher for each in run.launches}
        )

        def recorded(*args):
            self.trace.ran += run.launches
            self.trace.runs.append(run)
            return joined(*args)

        return recorded


@contextlib.contextmanager
def running_on(target):
    """Yields the options that select the target."""
    if target not in INTERPRETED:
        yield {"target": target}
        return
    with mock.patch.object(Runtimes, "__missing__", lambda *_: runtime):
        runtime = InterpretedRuntime(INTERPRETED[target])
        yield {"target": "auto"}


@contextlib.contextmanager
def traced():
    trace, load = Trace(), supply.load_kernels

    def recording(launch, launcher):
        def run(*args):
            trace.ran.append(launch)
            return launcher(*args)

        return (
            RecordingInRuns(run, launcher, trace) if isinstance(launcher, NativeLauncher) else run
        )

    def load_and_record(plan):
        trace.plans.append(plan)
        return {launch: recording(launch, each) for launch, each in load(plan).items()}

    planned_afresh = mock.patch.object(supply, "caches_are_on", lambda: False)
    with mock.patch.object(supply, "load_kernels", load_and_record), planned_afresh:
        yield trace


def check(
    fn, *calls, target, device="cpu", exact=False, grad=False, dynamic=False, slack=0.0, eager=()
):
    """Each call is a tuple of arguments. `eager` lists the operators that may fall back, or is
    None if any may, and then no kernel has to run either."""
    torch._dynamo.reset()
    with running_on(target) as options, traced() as trace, torch.set_grad_enabled(grad):
        function = torch.compile(fn, backend="accel", options=options, dynamic=dynamic)
        for call in calls:
            with StableTopk():
                want = observe(fn, fresh(call, device), grad)
            got = observe(function, fresh(call, device), grad)
            assert not (fault := difference(got, want, exact, slack)), f"{fault}\n{trace.report}"
    if eager is not None:
        assert trace.ran, f"no kernel ran\n{trace.report}"
        assert set(trace.fallbacks) <= set(eager), str(trace.report)
    return trace


def explain(fn, *args, target="ir"):
    with running_on(target) as options, torch.no_grad():
        return accel_backend.explain(fn, *args, options=options)


def printed(fn, *args):
    """The IR of each kernel of the function."""
    return "\n".join(kernel.source for kernel in explain(fn, *args).kernels)
