"""Compiles a kernel for a GPU that need not be present, and reads what it would use."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from typing import Any

from accel_backend.runtime.triton.blueprint import Blueprint
from accel_backend.runtime.triton.compat.compiler import compile_for, cuobjdump

# The shared memory that one program may have.
SHARED_BYTES = {"sm_80": 163 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10, "gfx942": 64 << 10}


@dataclass(frozen=True)
class GpuInspection:
    arch: str
    registers: int  # of each thread
    spill_bytes: int  # of each thread
    shared_bytes: int  # of each program
    assembly: str = field(repr=False)  # PTX, or AMDGCN


def inspect_kernel(blueprint: Blueprint, arch: str) -> GpuInspection:
    if arch not in SHARED_BYTES:
        valid = ", ".join(map(repr, SHARED_BYTES))
        raise ValueError(f"a triton kernel cannot be inspected for {arch!r}; it can be for {valid}")
    module, parameters = blueprint.module(), blueprint.parameters(blueprint.sizes)
    compiled = compile_for(getattr(module, blueprint.name), parameters, module.OPTIONS, arch)
    usage = _amd_usage if arch.startswith("gfx") else _nvidia_usage
    registers, spill_bytes, assembly = usage(compiled)
    return GpuInspection(arch, registers, spill_bytes, compiled.metadata.shared, assembly)


def _nvidia_usage(compiled: Any) -> tuple[int, int, str]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([cuobjdump(), "-res-usage", file.name], text=True)
    return _field(r"REG:", usage), _field(r"STACK:", usage), compiled.asm["ptx"]


def _amd_usage(compiled: Any) -> tuple[int, int, str]:
    assembly = compiled.asm["amdgcn"]
    spill_bytes = _field(r"\.private_segment_fixed_size:", assembly)
    return _field(r"\.vgpr_count:", assembly), spill_bytes, assembly


def _field(label: str, text: str) -> int:
    return int(re.findall(rf"{label}\s*(\d+)", text)[0])
