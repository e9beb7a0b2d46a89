"""Runs NKI kernels: on the simulator for CPU tensors, and through the Neuron SDK on its devices."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

import torch

from accel_backend.errors import BuildError, IndexOutOfRange
from accel_backend.nki import sdk
from accel_backend.nki.inspection import Inspection, TensorSpec, inspect
from accel_backend.nki.simulator.modules import load_source
from accel_backend.options import Options
from accel_backend.runtime import Launcher, Packed, Runtime, cache
from lowering.sizes import Sizes
from lowering.targets.base import Program
from lowering.targets.nki.boundary import parameters
from lowering.targets.nki.launches import Launch
from lowering.targets.nki.target import NkiTarget, launchable


class NkiRuntime(Runtime):
    def __init__(self, device: torch.device) -> None:
        # `set_float32_matmul_precision` sets this too, and unlike its getter it cannot raise.
        self.target = NkiTarget(tf32=torch.backends.cuda.matmul.fp32_precision == "tf32")
        self._device = device
        if device.type == "cpu":
            self.note = "NKI kernels run on the simulator, since the tensors are on the CPU"

    def load(self, programs: Sequence[Program]) -> list[Launcher]:
        sources = [self.standalone(program) for program in programs]
        distinct = dict(zip(sources, programs, strict=True))
        modules = {source: self._module(source, each.name) for source, each in distinct.items()}
        return [_launcher(modules[source], distinct[source].name) for source in sources]

    def pack(self, program: Program) -> Packed:
        return {"name": program.name, "source": self.standalone(program)}

    def unpack(self, packed: Packed) -> Launcher:
        return _launcher(self._module(packed["source"], packed["name"]), packed["name"])

    def features(self) -> tuple[str, ...]:
        return (sdk.chip_name(),)

    def standalone(self, program: Program) -> str:
        return launchable(program, str(self._device), sdk.default_cores())

    def inspect(self, program: Program, arch: str, sizes: Sizes) -> Inspection:
        assert isinstance(program.schedule, Launch)
        inputs = parameters(program.schedule, program.kernel.inputs)
        specs = [TensorSpec(x.stored_shape, str(x.dtype).removeprefix("torch.")) for x in inputs]
        module = load_source(program.source, _label(program.source, program.name), arch)
        kernel = getattr(module, program.name)[sdk.cores(arch)]
        return inspect(kernel, *(specs or [TensorSpec((1,), "float32")]), chip=arch)

    def _module(self, source: str, name: str) -> ModuleType:
        if self._device.type == "cpu":
            return load_source(source, _label(source, name), sdk.chip_name())
        if missing := sdk.what_to_install(self._device.type):
            raise BuildError(missing, kernel=name)
        # NKI parses a kernel's source, so that has to be a file.
        path = cache.fetch(["nki", source], ".py", lambda path: path.write_text(source, "utf-8"))
        spec = importlib.util.spec_from_file_location(f"accel_{path.stem.replace('-', '_')}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def open_runtime(device: torch.device, options: Options) -> Runtime:
    return NkiRuntime(device)


def _launcher(module: ModuleType, name: str) -> Launcher:
    """NKI compiles a kernel at its first launch, so that is where a build can still fail."""
    is_compiled = False

    def launch(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        nonlocal is_compiled
        try:
            results = module.launch(*inputs)
        except Exception as error:  # NKI documents no type for its own
            if _is_bad_index(error):
                raise IndexOutOfRange(str(error)) from None
            if is_compiled or isinstance(error, MemoryError | torch.OutOfMemoryError):
                raise
            cause = f"{type(error).__name__}: {error}"
            raise BuildError(f"NKI rejected a kernel\n{cause}", kernel=name) from error
        is_compiled = True
        return results

    return launch


def _is_bad_index(error: Exception) -> bool:
    """Raised by the generated `launch` itself, about the data, and not by NKI beneath it."""
    raiser = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, IndexError) and raiser.name == "launch"


def _label(source: str, name: str) -> str:
    """Stands for a file's name in errors. Kernels of one name may differ."""
    return f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:8]}.py"
