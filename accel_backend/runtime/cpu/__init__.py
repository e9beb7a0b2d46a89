"""Builds the CPU target's kernels with the system's C compiler, and calls them through ctypes."""

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from accel_backend.errors import BuildError, IndexOutOfRange
from accel_backend.options import Options
from accel_backend.runtime import Launcher, Runtime
from accel_backend.runtime.cpu import compiler
from accel_backend.runtime.cpu.forks import make_safe_to_fork
from accel_backend.runtime.cpu.launcher import launcher_source, standalone_source
from accel_backend.runtime.cpu.processor import InstructionSet, host_instructions, host_machine
from accel_backend.torch_compat import empty_strided_cpu
from lowering.targets.base import Program
from lowering.targets.cpu import CpuTarget


class CpuRuntime(Runtime):
    def __init__(self, instructions: InstructionSet) -> None:
        self.target = CpuTarget(host_machine(instructions))
        self._flags = (*compiler.FLAGS, *instructions.flags)

    def load(self, programs: Sequence[Program]) -> list[Launcher]:
        distinct = {program.source: program for program in programs}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as builders:
            libraries = dict(zip(distinct, builders.map(self._library, distinct.values())))
        return [_launcher(program, libraries[program.source]) for program in programs]

    def standalone(self, program: Program) -> str:
        return standalone_source(program, compiler.headers(), (*self._flags, "-fopenmp"))

    def _library(self, program: Program) -> ctypes.CDLL:
        try:
            library = compiler.load(program.source, self._flags)
        except compiler.CompilerError as error:
            raise BuildError(str(error), program.name) from error
        make_safe_to_fork(library)
        return library


def open_runtime(device: torch.device, options: Options) -> Runtime:
    return CpuRuntime(host_instructions())


def _launcher(program: Program, library: ctypes.CDLL) -> Launcher:
    names = {
        "__name__": __name__,
        "ctypes": ctypes,
        "torch": torch,
        "library": library,
        "empty_strided": empty_strided_cpu,
        "IndexOutOfRange": IndexOutOfRange,
    }
    exec(launcher_source(program), names)
    return names["launch"]
