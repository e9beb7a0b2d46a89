"""Turns a program's source into a module, and says what its kernel takes."""

import types
from collections.abc import Iterable

import torch

from accel_backend.runtime import cache
from lowering.targets.base import Program
from lowering.targets.triton.schedule import TritonSchedule


def import_program(program: Program) -> types.ModuleType:
    """By way of a file, since `triton.jit` reads the source of a function."""
    path = cache.fetch([program.source], ".py", lambda file: file.write_text(program.source))
    module = types.ModuleType("accel_kernel")
    exec(compile(program.source, path, "exec"), vars(module))
    return module


def schedule_of(program: Program) -> TritonSchedule:
    assert isinstance(program.schedule, TritonSchedule)
    return program.schedule


def argument_types(program: Program, sizes: Iterable[int]) -> list[torch.dtype | int]:
    buffers = (buffer.dtype for buffer in program.kernel.buffer_names)
    return [*buffers, *(each.dtype for each in schedule_of(program).scratch.values()), *sizes]
