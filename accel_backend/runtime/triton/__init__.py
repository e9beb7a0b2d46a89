"""Runs Triton kernels: on the GPU that holds the tensors, or in the interpreter for CPU tensors."""

import ast
import dataclasses
import importlib
import inspect
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from accel_backend.errors import BuildError, IndexOutOfRange
from accel_backend.options import Options
from accel_backend.runtime import Launcher, Packed, Runtime
from accel_backend.runtime.triton.blueprint import Blueprint, blueprint_of
from lowering.printing.parsing import parse, undisturbed
from lowering.sizes import Sizes
from lowering.targets.base import Program
from lowering.targets.triton import Gpu, TritonTarget


def open_runtime(device: torch.device, options: Options) -> Runtime:
    gpu = Gpu(
        tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
        is_deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    if device.type == "cpu":
        return InterpreterRuntime(TritonTarget(gpu, "cpu"))
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    gpu = dataclasses.replace(gpu, processors=processors)
    return GpuRuntime(TritonTarget(gpu, str(device), options.autotune), device)


class TritonRuntime(Runtime):
    """Triton is imported only to build, so that planning works without it."""

    def __init__(self, target: TritonTarget) -> None:
        self.target = target

    def load(self, programs: Sequence[Program]) -> list[Launcher]:
        _require_triton()
        distinct = {program.source: program for program in programs}
        built = {s: self.build(blueprint_of(each, self.target)) for s, each in distinct.items()}
        return [built[program.source] for program in programs]

    def pack(self, program: Program) -> Packed:
        return dataclasses.asdict(blueprint_of(program, self.target))

    def unpack(self, packed: Packed) -> Launcher:
        _require_triton()
        return self.build(_blueprint(packed))

    @abstractmethod
    def build(self, blueprint: Blueprint) -> Launcher: ...

    def standalone(self, program: Program) -> str:
        _require_triton()
        from accel_backend.runtime.triton.compat.reductions import workaround_source

        return program.source + workaround_source()

    def inspect(self, program: Program, arch: str, sizes: Sizes) -> Any:
        _require_triton()
        from accel_backend.runtime.triton.inspection import inspect_kernel

        return inspect_kernel(blueprint_of(program, self.target), arch)


class InterpreterRuntime(TritonRuntime):
    note = "The tensors are on the CPU, so Triton kernels run in Triton's interpreter."

    def standalone(self, program: Program) -> str:
        source = super().standalone(program)
        from accel_backend.runtime.triton.compat import interpreter

        statements = parse(inspect.getsource(interpreter)).body
        with undisturbed():
            definition = inspect.getsource(interpreter.Interpreter)
        imports = (ast.unparse(n) for n in statements if isinstance(n, ast.Import | ast.ImportFrom))
        return "\n\n".join(
            [
                source,
                "# The rest runs the kernel on CPU tensors. Remove it to launch on a GPU.\n"
                + "\n".join(line for line in imports if f"{line}\n" not in source)
                + "\n",
                definition,
                f"{program.name} = Interpreter({program.name})\n",
            ]
        )

    def build(self, blueprint: Blueprint) -> Launcher:
        from accel_backend.runtime.triton.compat.interpreter import Interpreter

        module = blueprint.module()
        setattr(module, blueprint.name, Interpreter(getattr(module, blueprint.name), undisturbed))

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

    def features(self) -> tuple[str, ...]:
        return (torch.cuda.get_device_name(self.device),)

    def build(self, blueprint: Blueprint) -> Launcher:
        from accel_backend.runtime.triton.autotune import tuned
        from accel_backend.runtime.triton.launcher import gpu_launcher

        index, tilings = self.device.index, (blueprint, *blueprint.alternatives)
        if len(tilings) == 1:
            return gpu_launcher(blueprint, index)
        identity = [torch.cuda.get_device_name(index), *(each.source for each in tilings)]
        builders = [partial(gpu_launcher, each, index) for each in tilings]
        return tuned(builders, identity, index)


def _blueprint(packed: Packed) -> Blueprint:
    return Blueprint(**{**packed, "alternatives": tuple(map(_blueprint, packed["alternatives"]))})


def _require_triton() -> None:
    try:
        importlib.import_module("accel_backend.runtime.triton.compat.compiler")
    except ImportError as error:
        message = f"Triton cannot be imported ({error}): install triton 3.6 to 3.8"
        raise BuildError(message) from error
