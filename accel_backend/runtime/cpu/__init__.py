"""Builds the CPU target's kernels with the system's C compiler, and calls them through ctypes."""

import ctypes
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from accel_backend.errors import BuildError, IndexOutOfRange
from accel_backend.options import Options
from accel_backend.runtime import Launcher, Packed, Runtime, cache
from accel_backend.runtime.cpu import compiler
from accel_backend.runtime.cpu.forks import make_safe_to_fork
from accel_backend.runtime.cpu.launcher import launcher_source, standalone_source
from accel_backend.runtime.cpu.processor import (
    InstructionSet,
    features,
    host_instructions,
    host_machine,
)
from accel_backend.runtime.cpu.runs import CpuLauncher
from accel_backend.torch_compat import empty_strided_cpu
from lowering.targets.base import Program
from lowering.targets.cpu import CpuTarget


class CpuRuntime(Runtime):
    def __init__(self, instructions: InstructionSet) -> None:
        self.target = CpuTarget(host_machine(instructions))
        self._features = features(instructions)
        self._flags = (*compiler.FLAGS, *instructions.flags)

    def load(self, programs: Sequence[Program]) -> list[Launcher]:
        distinct = {program.source: program for program in programs}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as builders:
            libraries = dict(zip(distinct, builders.map(self._library, distinct.values())))
        # Programs with equal sources may still give their results different shapes.
        launchers = {p: _launcher(launcher_source(p), libraries[p.source]) for p in set(programs)}
        return [launchers[program] for program in programs]

    def pack(self, program: Program) -> Packed:
        library = compiler.library_for(program.source, self._flags).read_bytes()
        return {"launcher": launcher_source(program), "library": library}

    def unpack(self, packed: Packed) -> Launcher:
        content = packed["library"]
        digest = hashlib.sha256(content).hexdigest()
        path = cache.fetch([digest], ".so", lambda file: file.write_bytes(content))
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:  # such as an older C library than it was built for
            raise BuildError(f"a stored kernel cannot be loaded\n{error}") from error
        return _launcher(packed["launcher"], library)

    def features(self) -> tuple[str, ...]:
        return self._features

    def builder(self) -> str | None:
        return compiler.identity()

    def standalone(self, program: Program) -> str:
        return standalone_source(program, compiler.headers(), (*self._flags, "-fopenmp"))

    def _library(self, program: Program) -> ctypes.CDLL:
        try:
            return compiler.load(program.source, self._flags)
        except compiler.CompilerError as error:
            raise BuildError(str(error), program.name) from error


def open_runtime(device: torch.device, options: Options) -> Runtime:
    return CpuRuntime(host_instructions())


def _launcher(source: str, library: ctypes.CDLL) -> Launcher:
    """The launchers in saved functions use these names too."""
    make_safe_to_fork(library)
    names = {
        "__name__": __name__,
        "ctypes": ctypes,
        "torch": torch,
        "library": library,
        "empty_strided": empty_strided_cpu,
        "IndexOutOfRange": IndexOutOfRange,
    }
    exec(source, names)
    is_recent = hasattr(library, "run_launches")  # the first saved functions lack it
    return CpuLauncher(names["launch"], library) if is_recent else names["launch"]
