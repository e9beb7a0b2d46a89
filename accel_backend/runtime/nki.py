"""Runs NKI kernels: on the simulator for CPU tensors, and through the Neuron SDK on its devices."""

import hashlib
import importlib.util
from collections.abc import Sequence
from types import ModuleType

import torch

from accel_backend import cache
from accel_backend.errors import BuildError, IndexOutOfRange
from accel_backend.nki import sdk
from accel_backend.nki.inspection import Inspection, TensorSpec, inspect
from accel_backend.nki.simulator.modules import load_source
from accel_backend.options import Options
from accel_backend.runtime import Launcher, Runtime
from lowering.sizes import Sizes
from lowering.targets.base import Program
from lowering.targets.nki.boundary import parameters
from lowering.targets.nki.planning import NkiSchedule
from lowering.targets.nki.target import NkiTarget, launchable


class NkiRuntime(Runtime):
    target = NkiTarget()

    def load(self, programs: Sequence[Program]) -> list[Launcher]:
        sources = [self.standalone(program) for program in programs]
        named = dict(zip(sources, programs, strict=True))
        modules = {source: self._module(source, each) for source, each in named.items()}
        return [_launcher(modules[source]) for source in sources]

    def inspect(self, program: Program, arch: str, sizes: Sizes) -> Inspection:
        assert isinstance(program.schedule, NkiSchedule)
        inputs, _ = parameters(program.schedule)
        specs = (TensorSpec(x.stored_shape, str(x.dtype).removeprefix("torch.")) for x in inputs)
        module = load_source(program.source, _label(program.source, program), arch)
        return inspect(getattr(module, program.name), *specs, chip=arch)

    def _module(self, source: str, program: Program) -> ModuleType:
        raise NotImplementedError


class SimulatorRuntime(NkiRuntime):
    note = "NKI kernels run on the simulator, since the tensors are on the CPU"

    def standalone(self, program: Program) -> str:
        return launchable(program, cores=None)

    def _module(self, source: str, program: Program) -> ModuleType:
        return load_source(source, _label(source, program), sdk.chip_name())


class DeviceRuntime(NkiRuntime):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def standalone(self, program: Program) -> str:
        return launchable(program, sdk.default_cores())

    def _module(self, source: str, program: Program) -> ModuleType:
        """NKI parses a kernel's source, so it has to be a file."""
        if missing := sdk.what_to_install(self._device.type):
            raise BuildError(missing, kernel=program.name)
        path = cache.fetch(["nki", source], ".py", lambda path: path.write_text(source, "utf-8"))
        spec = importlib.util.spec_from_file_location(f"accel_{path.stem.replace('-', '_')}", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def open_runtime(device: torch.device, options: Options) -> Runtime:
    return SimulatorRuntime() if device.type == "cpu" else DeviceRuntime(device)


def _launcher(module: ModuleType) -> Launcher:
    def launch(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        try:
            return module.launch(*inputs)
        except IndexError as error:
            raise IndexOutOfRange(str(error)) from None

    return launch


def _label(source: str, program: Program) -> str:
    """Stands for a file's name in errors. Kernels of one name may differ."""
    return f"{program.name}_{hashlib.sha256(source.encode()).hexdigest()[:8]}.py"
