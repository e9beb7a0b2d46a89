"""The option `verify`: each launch is held against eager, on the inputs that it really gets."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from accel_backend.errors import MismatchError
from accel_backend.planning.plan import Launch, Plan
from accel_backend.runtime import Launcher
from accel_backend.tools.comparison import first_difference
from accel_backend.tools.reference import Boundaries, Reference
from accel_backend.tools.report import described
from accel_backend.tools.scripts import write_reproducer
from lowering.sizes import Sizes

log = logging.getLogger(__name__)

Function = Callable[..., Sequence[Any]]


class Verifier:
    """Wraps a plan's launchers, and then the host function that calls them."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._references = Boundaries(plan).references
        chains = (each for each in self._references.values() if len(each.launches) > 1)
        self._needed_later = {buffer for chain in chains for buffer in chain.inputs}
        self._call = threading.local()

    def launchers(self, launchers: Mapping[Launch, Launcher]) -> dict[Launch, Launcher]:
        return {launch: self._checked(launch, launcher) for launch, launcher in launchers.items()}

    def function(self, host: Function) -> Function:
        def call(arguments: list[Any], *symbols: int) -> Sequence[Any]:
            self._call.sizes = Sizes(dict(zip(self._plan.symbols.all, symbols)))
            self._call.kept = {}
            try:
                return host(arguments, *symbols)
            finally:
                self._call.kept.clear()

        return call

    def _checked(self, launch: Launch, launcher: Launcher) -> Launcher:
        kernel, reference = launch.program.kernel, self._references.get(launch)

        def verified(*arguments: Any) -> Sequence[torch.Tensor]:
            given = dict(zip(kernel.inputs, arguments))
            self._call.kept |= {buffer: given[buffer] for buffer in self._needed_later & {*given}}
            results = launcher(*arguments)
            if reference:
                tensors = self._call.kept | given | dict(zip(kernel.outputs, results))
                inputs = [tensors[buffer] for buffer in reference.inputs]
                self._compare(launch, reference, inputs, [tensors[b] for b in reference.outputs])
            return results

        return verified

    def _compare(
        self,
        launch: Launch,
        reference: Reference,
        inputs: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
    ) -> None:
        sizes = self._call.sizes
        expected = partial(_defined_by(reference.source(sizes)), *inputs)
        if difference := first_difference(results, expected):
            script = write_reproducer(launch, reference, sizes, inputs)
            raise MismatchError(
                f"{described(launch)} does not agree with eager: {difference}\n"
                f"To reproduce this, run {script}"
            )
        log.debug("%s agrees with eager", launch.program.name)


def reproducer_of_build(plan: Plan, launch: Launch) -> Path:
    return write_reproducer(launch, Boundaries(plan).covering(launch), plan.symbols.sizes)


@lru_cache(maxsize=1024)
def _defined_by(source: str) -> Callable[..., Sequence[torch.Tensor]]:
    names: dict[str, Any] = {"torch": torch, "aten": torch.ops.aten}
    exec(source, names)
    return names["reference"]
