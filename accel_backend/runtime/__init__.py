"""Runtimes: each pairs a target with the means to build, load and launch its programs."""

import contextlib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from accel_backend.options import Options
from lowering.refusal import Refusal
from lowering.sizes import Sizes
from lowering.targets.base import Program, Target

# Takes tensors for a kernel's inputs and ints for its symbols; returns its outputs, newly made.
Launcher = Callable[..., Sequence[torch.Tensor]]

Packed = Mapping[str, Any]

_NATIVE_TARGETS = {"cpu": "cpu", "cuda": "triton", "xla": "nki", "neuron": "nki"}


class Runtime(ABC):
    """Made for one device. Making it builds nothing, so that `explain` needs no tools."""

    target: Target
    note = ""  # for the report, when kernels would not run on the hardware they were made for

    @abstractmethod
    def load(self, programs: Sequence[Program]) -> list[Launcher]:
        """A launcher for each program, or `BuildError`. Equal sources are built once."""

    def pack(self, program: Program) -> Packed | None:
        """A built kernel as plain data for `unpack`, or None if it cannot be stored.

        Saved functions hold this, so later releases must go on reading it.
        """
        return None

    def unpack(self, packed: Packed) -> Launcher:
        raise NotImplementedError

    def features(self) -> tuple[str, ...]:
        """What the device has. Packed kernels run wherever all of it is found."""
        return ()

    def builder(self) -> str | None:
        """Names the tool that would build a kernel. None if there is none."""
        return self.target.name

    def standalone(self, program: Program) -> str:
        """A Python module that needs no accel, and defines the program's launcher as `launch`."""
        return program.source

    def inspect(self, program: Program, arch: str, sizes: Sizes) -> Any:
        raise ValueError(f"a {self.target.name} kernel cannot be inspected for {arch!r}")


class Runtimes(dict[torch.device, Runtime]):
    """The runtime for each device, from `open_runtime` in the module named after its target."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def of(self, devices: Iterable[torch.device]) -> list[Runtime]:
        """For those of the devices that the target runs on."""
        found = []
        for device in devices:
            with contextlib.suppress(Refusal):
                found.append(self[device])
        return found

    def __missing__(self, device: torch.device) -> Runtime:
        native = _NATIVE_TARGETS.get(device.type)
        name = native if self._options.target == "auto" else self._options.target
        if name is None or (name != native and device.type != "cpu"):
            raise Refusal(f"the {self._options.target} target does not run on {device.type}")
        module = importlib.import_module(f"{__name__}.{name}")
        return self.setdefault(device, module.open_runtime(device, self._options))
