"""The option `verify`: each launch is held against eager, on the inputs that it really gets."""

import logging
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from accel_backend.errors import MismatchError
from accel_backend.planning.plan import Launch, Plan
from accel_backend.planning.references import Reference, References
from accel_backend.runtime import Launcher
from accel_backend.runtime.host import Function, defined_by
from accel_backend.tools.comparison import first_difference
from accel_backend.tools.scripts import write_reproducer

log = logging.getLogger(__name__)

_defined_by = lru_cache(maxsize=1024)(defined_by)


class Verifier:
    """Wraps a plan's launchers, and then the host function that calls them."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._references = References(plan)
        chains = (each for each in self._references.values() if len(each.launches) > 1)
        self._needed_later = {variable for chain in chains for variable in chain.inputs}
        self._call = threading.local()

    def launchers(self, launchers: Mapping[Launch, Launcher]) -> dict[Launch, Launcher]:
        return {launch: self._checked(launch, launcher) for launch, launcher in launchers.items()}

    def function(self, host: Function) -> Function:
        def call(arguments: list[Any], *symbols: int) -> Sequence[Any]:
            self._call.sizes = symbols[: len(self._plan.domain.planned_at)]
            self._call.kept = {}
            try:
                return host(arguments, *symbols)
            finally:
                self._call.kept.clear()

        return call

    def _checked(self, launch: Launch, launcher: Launcher) -> Launcher:
        reference = self._references.get(launch)

        def verified(*arguments: Any) -> Sequence[torch.Tensor]:
            given = dict(zip(launch.inputs, arguments))
            given |= {old: _copy_of(given[old]) for _, old in launch.written}
            self._call.kept |= {each: given[each] for each in self._needed_later & {*given}}
            results = launcher(*arguments)
            if reference:
                tensors = self._call.kept | given | dict(zip(launch.outputs, results))
                inputs = [tensors[each] for each in reference.inputs]
                self._compare(launch, reference, inputs, [tensors[x] for x in reference.outputs])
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
                f"{launch.described} does not agree with eager: {difference}\n"
                f"To reproduce this, run {script}"
            )
        log.debug("%s agrees with eager", launch.name)


def _copy_of(x: torch.Tensor) -> torch.Tensor:
    """For the reference to start from, since the launch is about to overwrite it."""
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def reproducer_of_build(plan: Plan, launch: Launch) -> Path:
    return write_reproducer(launch, References(plan).covering(launch), plan.domain.planned_at)
