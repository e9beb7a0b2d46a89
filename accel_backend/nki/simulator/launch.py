"""`nki.jit`, and running a kernel on one core or two."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from accel_backend.nki.simulator.core import Core, current_chip, running_core, selected_chip
from accel_backend.nki.simulator.dtypes import STORED_AS, dtype_named
from accel_backend.nki.simulator.errors import Site, kernel_site, refusal
from accel_backend.nki.simulator.memory import Buffer, Memory, Storage
from accel_backend.nki.simulator.team import Team, check_same_control_flow
from accel_backend.nki.simulator.tensor import Tensor
from lowering.targets.nki.chips import Chip


@dataclass(frozen=True)
class TensorSpec:
    """A tensor argument without its data."""

    shape: tuple[int, ...]
    dtype: Any


class Outcome(NamedTuple):
    """What one core did."""

    core: Core
    result: Any
    peak_bytes: dict[Buffer, int]


class Kernel:
    """A function under `nki.jit`. Call it on NumPy arrays; `kernel[2]` runs it on two cores."""

    def __init__(self, function: Callable[..., Any], chip: Chip, cores: int = 1) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.chip = chip  # for calls made after the `simulated` block has ended
        self.cores = cores

    def __getitem__(self, cores: Any) -> Kernel:
        if cores not in (1, 2, (1,), (2,)):
            raise refusal(f"a kernel runs on 1 or 2 cores, not {cores!r}; there is no launch grid")
        return Kernel(self.function, self.chip, cores if isinstance(cores, int) else cores[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running_core.get() is not None:  # one kernel calls another, which is inlined
            return self.function(*args, **kwargs)
        outcomes = self.run(selected_chip.get() or self.chip, args, kwargs, shapes_only=False)
        return _collect([outcome.result for outcome in outcomes])

    def run(
        self, chip: Chip, args: tuple[Any, ...], kwargs: dict[str, Any], shapes_only: bool
    ) -> list[Outcome]:
        team = Team(self.cores)
        arguments = _Arguments(shapes_only)
        args = arguments.convert(args)
        kwargs = {name: arguments.convert(value) for name, value in kwargs.items()}

        def run_core(program_id: int) -> Outcome:
            core = Core(chip, team, program_id, shapes_only)
            token = running_core.set(core)
            try:
                with np.errstate(all="ignore"):
                    result = self.function(*args, **kwargs)
            finally:
                running_core.reset(token)
            self._check_result(result)
            return Outcome(core, result, core.finish())

        outcomes = team.run([functools.partial(run_core, core) for core in range(self.cores)])
        check_same_control_flow([outcome.core.loops for outcome in outcomes])
        arguments.write_back()
        return outcomes

    def _check_result(self, result: Any) -> None:
        if isinstance(result, (tuple, list)) and result:
            for item in result:
                self._check_result(item)
        elif not isinstance(result, Tensor):
            code = self.function.__code__
            definition = Site(code.co_filename, code.co_firstlineno, "")
            raise refusal(f"a kernel must return tensors, not {result!r}", definition)
        elif result.buffer is not Buffer.shared_hbm:
            raise refusal(
                f"a result must be in nl.shared_hbm, unlike {result}", result.storage.site
            )


class _Arguments:
    """Puts a launch's arrays in HBM."""

    def __init__(self, shapes_only: bool) -> None:
        self.shapes_only = shapes_only
        self._copies: list[tuple[np.ndarray, np.ndarray, Storage]] = []

    def convert(self, value: Any) -> Any:
        if isinstance(value, list):
            raise refusal("a list cannot be a kernel's argument; pass a tuple")
        if type(value) is tuple:
            return tuple(self.convert(item) for item in value)
        if isinstance(value, np.ndarray) or (self.shapes_only and isinstance(value, TensorSpec)):
            return self._tensor(value)
        if hasattr(value, "__dlpack__") or isinstance(value, TensorSpec):
            raise refusal(f"the simulator runs on NumPy arrays, not on {type(value).__name__}")
        return value

    def write_back(self) -> None:
        for original, copy, storage in self._copies:
            if storage.was_written:
                original[...] = copy

    def _tensor(self, value: np.ndarray | TensorSpec) -> Tensor:
        dtype, shape = dtype_named(value.dtype), tuple(value.shape)
        size = math.prod(shape) * STORED_AS[dtype].itemsize
        if size == 0:
            raise refusal(f"a tensor cannot be empty, as one of shape {shape} is")
        storage = Storage(Buffer.shared_hbm, 1, size, kernel_site())
        if isinstance(value, np.ndarray) and not self.shapes_only:
            dense = np.ascontiguousarray(value)
            storage.memory = Memory(dense.reshape(-1).view(np.uint8), fully_written=True)
            if not value.flags.c_contiguous:
                self._copies.append((value, dense, storage))
        return Tensor(storage, dtype, shape)


def _collect(results: list[Any]) -> Any:
    """Turn what each core returned into arrays."""
    first = results[0]
    if not isinstance(first, Tensor):
        return tuple(_collect(list(items)) for items in zip(*results, strict=True))
    for other in results[1:]:
        first.memory.learn_writes_of(other.memory)
    if not first.memory.fully_written and not first.states().all():
        position = np.argwhere(first.states() == 0)[0].tolist()
        raise refusal(f"element {position} of this result was never written", first.storage.site)
    return first.elements().astype(np.bool_) if first.dtype == "bool" else first.elements().copy()


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    if "platform_target" in options:
        raise refusal("platform_target is no longer accepted")
    if function is None:
        return functools.partial(jit, **options)
    if isinstance(function, Kernel):
        return function
    if not inspect.isfunction(function):
        raise refusal(f"it takes a function, not {function!r}")
    return Kernel(function, current_chip())


def simulate(kernel: Callable[..., Any]) -> Kernel:
    """`nki.simulate`, which changes nothing here: every kernel is simulated."""
    return jit(kernel)
