"""A plan with its kernels loaded, ready to call."""

from collections.abc import Callable, Mapping
from typing import Any

from accel_backend.options import Options
from accel_backend.planning.plan import Call, Launch, Plan
from accel_backend.runtime import Launcher
from accel_backend.runtime.cuda_graphs import replayed
from accel_backend.runtime.division import divided
from accel_backend.runtime.folding import Folding
from accel_backend.runtime.host import Function, Host, Listener
from accel_backend.runtime.routine import Routine
from accel_backend.torch_compat import profiled_as
from lowering.cached import cached_property


class Variant:
    def __init__(
        self,
        plan: Plan,
        launchers: Mapping[Launch, Launcher],
        options: Options,
        trusts_inputs: bool,
        on_failure: Listener,
    ) -> None:
        self.plan = plan
        self._host: Host | None = None
        self._folding: Folding | None = None
        if options.verify:
            from accel_backend.tools.verify import Verifier

            verifier = Verifier(plan)
            host = Host(plan, verifier.launchers(launchers), trusts_inputs, on_failure)
            self.function = verifier.function(host.function())
            return
        whole = Routine.whole(plan)
        host = self._unfolded = Host(plan, launchers, trusts_inputs, on_failure, whole)
        if parts := divided(whole):
            self._folding = Folding(parts.once, launchers)
            host = Host(plan, launchers, trusts_inputs, on_failure, parts.each_call)
        direct = host.function()
        function = replayed(direct, plan) if options.cuda_graphs else direct
        if function is direct:  # the device itself names the kernels of a replay
            self._host = host
        self.function = self._after_folding(function)

    @cached_property
    def profiled(self) -> Function:
        """The function for when `torch.profiler` is on, which names each kernel to it."""
        return self._after_folding(self._host.function(_named)) if self._host else self.function

    def _after_folding(self, function: Function) -> Function:
        return self._folding.before(function, self._unfolded) if self._folding else function


def _named(step: Launch | Call, function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(step, Call):  # torch names its own operators
        return function

    def launch(*args: Any) -> Any:
        with profiled_as(step.name):
            return function(*args)

    return launch
