"""Runs Triton kernels: on the GPU that holds the tensors, or in the interpreter for CPU tensors."""

import ast
import importlib
import inspect
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch

from accel_backend.errors import BuildError, IndexOutOfRange
from accel_backend.options import Options
from accel_backend.runtime import Launcher, Runtime
from accel_backend.runtime.triton.modules import argument_types, import_program, schedule_of
from lowering.sizes import Sizes
from lowering.targets.base import Program
from lowering.targets.triton import Gpu, TritonTarget


def open_runtime(device: torch.device, options: Options) -> Runtime:
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if device.type == "cpu":
        return InterpreterRuntime(TritonTarget(Gpu(tf32=tf32), "cpu"))
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return GpuRuntime(TritonTarget(Gpu(processors, tf32), str(device), options.autotune), device)


class TritonRuntime(Runtime):
    def __init__(self, target: TritonTarget) -> None:
        self.target = target

    def load(self, programs: Sequence[Program]) -> list[Launcher]:
        distinct = {program.source: program for program in programs}
        launchers = {source: self._load(program) for source, program in distinct.items()}
        return [launchers[program.source] for program in programs]

    def inspect(self, program: Program, arch: str, sizes: Sizes) -> Any:
        compat()
        from accel_backend.runtime.triton.inspection import inspect_program

        return inspect_program(program, arch, sizes)

    @abstractmethod
    def _load(self, program: Program) -> Launcher: ...


class InterpreterRuntime(TritonRuntime):
    note = "The tensors are on the CPU, so Triton kernels run in Triton's interpreter."

    def standalone(self, program: Program) -> str:
        module = ast.parse(inspect.getsource(compat()))
        imports = (
            ast.unparse(n) for n in module.body if isinstance(n, ast.Import | ast.ImportFrom)
        )
        return "\n\n".join(
            [
                program.source,
                "# The rest runs the kernel on CPU tensors. Remove it to launch on a GPU.\n"
                + "\n".join(line for line in imports if f"{line}\n" not in program.source)
                + "\n",
                inspect.getsource(compat().Interpreter),
                f"{program.name} = Interpreter({program.name})\n",
            ]
        )

    def _load(self, program: Program) -> Launcher:
        interpreter, module = compat().Interpreter, import_program(program)
        setattr(module, program.name, interpreter(getattr(module, program.name)))

        def launch(*args: Any) -> Sequence[torch.Tensor]:
            try:
                return module.launch(*args)
            except IndexError as error:
                raise IndexOutOfRange(str(error)) from None

        return launch


class GpuRuntime(TritonRuntime):
    def __init__(self, target: TritonTarget, device: torch.device) -> None:
        super().__init__(target)
        self.device = device

    def _load(self, program: Program) -> Launcher:
        compat()
        others = map(self.target.program, schedule_of(program).alternatives)
        modules = {each: import_program(each) for each in (program, *others)}
        if len(modules) == 1:
            return self._build(program, modules[program])
        from accel_backend.runtime.triton.autotune import tuned

        identity = [torch.cuda.get_device_name(self.device), *(each.source for each in modules)]
        builders = [partial(self._build, each, module) for each, module in modules.items()]
        return self._on_device(tuned(builders, identity))

    def _build(self, program: Program, module: ModuleType) -> Launcher:
        arguments = argument_types(program, schedule_of(program).hints)
        try:
            with torch.cuda.device(self.device):
                compat().prepare(getattr(module, program.name), arguments, module.OPTIONS)
        except Exception as error:  # Triton's passes, ptxas and the driver each have their own
            message = f"Triton failed with {type(error).__name__}\n{error}"
            raise BuildError(message, kernel=program.name) from error
        return self._on_device(module.launch)

    def _on_device(self, launcher: Launcher) -> Launcher:
        """Triton launches on the current device, in its current stream."""
        index = self.device.index

        def launch(*args: Any) -> Sequence[torch.Tensor]:
            if torch.cuda.current_device() == index:
                return launcher(*args)
            with torch.cuda.device(index):
                return launcher(*args)

        return launch


def compat() -> ModuleType:
    """Triton is imported only to build, so that planning works without it."""
    try:
        return importlib.import_module("accel_backend.runtime.triton.triton_compat")
    except ImportError as error:
        raise BuildError(
            f"Triton cannot be imported ({error}): install triton 3.6 to 3.8"
        ) from error
