"""All that building a Triton kernel needs, as plain data."""

from __future__ import annotations

import types
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch

from accel_backend.runtime import cache
from lowering.ir import Kernel, Load, Store
from lowering.sizes import exact_quotient, symbols_in
from lowering.targets.base import Program, Target
from lowering.targets.triton.schedule import TritonSchedule

ALIGNMENT = 16  # of addresses in bytes and of sizes in elements, for loads to be vectors


class Parameter(NamedTuple):
    dtype: torch.dtype
    is_pointer: bool
    is_aligned: bool


_FLOAT = Parameter(torch.float64, False, False)


@dataclass(frozen=True)
class Blueprint:
    name: str
    source: str
    buffers: tuple[torch.dtype, ...]  # the inputs, the outputs and the scratch memory
    sizes: tuple[int, ...]  # in the call that was planned
    aligning: tuple[int, ...]  # the numbers of the sizes that the faster build takes to be aligned
    alternatives: tuple[Blueprint, ...] = ()  # for the autotuner to try
    by_value: tuple[int, ...] = ()  # the numbers of the buffers that are passed as a float64

    def parameters(
        self, sizes: Sequence[int], unaligned: Collection[int] = ()
    ) -> tuple[Parameter, ...]:
        """For a launch with these sizes, whose buffers are aligned except for those numbered."""
        promised = () if any(sizes[i] % ALIGNMENT for i in self.aligning) else self.aligning
        pointers = (Parameter(x, True, i not in unaligned) for i, x in enumerate(self.buffers))
        return (
            *(_FLOAT if i in self.by_value else each for i, each in enumerate(pointers)),
            *(Parameter(_integer_type(size), False, i in promised) for i, size in enumerate(sizes)),
        )

    def foreseen(self) -> set[tuple[Parameter, ...]]:
        """The one or two builds that serve all sizes below 2**31."""
        return {
            self.parameters([rest if i in self.aligning else n for i, n in enumerate(self.sizes)])
            for rest in (0, 1)
        }

    def module(self) -> types.ModuleType:
        """By way of a file, since `triton.jit` reads the source of a function."""
        path = cache.fetch([self.source], ".py", lambda file: file.write_text(self.source))
        module = types.ModuleType("accel_kernel")
        exec(compile(self.source, path, "exec"), vars(module))
        return module


def blueprint_of(program: Program, target: Target) -> Blueprint:
    schedule, kernel = program.schedule, program.kernel
    assert isinstance(schedule, TritonSchedule)
    buffers = [buffer.dtype for buffer in kernel.buffer_names]
    buffers += [scratch.dtype for scratch in schedule.scratch.values()]
    symbols = _aligning_symbols(kernel)
    relevant = [i for i, symbol in enumerate(kernel.symbols) if symbol in symbols]
    # One that is not aligned today probably varies, and should not cost the others their vectors.
    aligning = [i for i in relevant if schedule.hints[i] % ALIGNMENT == 0] or relevant
    alternatives = (blueprint_of(target.program(each), target) for each in schedule.alternatives)
    by_value = (i for i, buffer in enumerate(kernel.inputs) if buffer.is_on_host)
    details = (*buffers,), schedule.hints, (*aligning,), (*alternatives,), (*by_value,)
    return Blueprint(program.name, program.source, *details)


def _aligning_symbols(kernel: Kernel) -> set[sympy.Symbol]:
    """Those that decide where a run of adjacent elements starts or ends, in the matrices."""
    accesses = [value for value in kernel.values if isinstance(value, Load | Store)]
    sizes = []
    for access in [each for each in accesses if len(each.axes) > 1] or accesses:
        if runs := [axis.length for axis, step in access.index.strides.items() if step == 1]:
            sizes += [*runs, access.index.constant, *access.index.terms.values()]
    return symbols_in(size for size in sizes if exact_quotient(size, ALIGNMENT) is None)


def _integer_type(size: int) -> torch.dtype:
    return torch.int32 if -(1 << 31) <= size < 1 << 31 else torch.int64
