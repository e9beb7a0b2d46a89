"""The host's processor, as torch sees it, so that `ATEN_CPU_CAPABILITY` steers both."""

import contextlib
import operator
import platform
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path

import torch

from lowering.targets.cpu.machine import Extension, Machine

_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_EXTENSIONS = {
    Extension.BF16: "avx512_bf16",
    Extension.VNNI: "avx512_vnni",
    Extension.VPOPCNT: "avx512_vpopcntdq",
}


@dataclass(frozen=True)
class InstructionSet:
    name: str
    vector_bytes: int
    registers: int
    flags: tuple[str, ...] = ()


AVX512 = InstructionSet("AVX-512", 64, 32, (*_AVX512, "-mprefer-vector-width=512"))
AVX2 = InstructionSet("AVX2", 32, 16, _AVX2)
NEON = InstructionSet("NEON", 16, 32)
PORTABLE = InstructionSet("portable", 16, 16)


def host_instructions() -> InstructionSet:
    if platform.machine() in ("aarch64", "arm64"):
        return NEON
    return {"AVX512": AVX512, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability(), PORTABLE)


def host_machine(instructions: InstructionSet) -> Machine:
    return Machine(
        instructions.vector_bytes,
        instructions.registers,
        torch.get_num_threads(),
        _cache_bytes(),
        _extensions(instructions),
        _library_types(instructions),
    )


def features(instructions: InstructionSet) -> tuple[str, ...]:
    """All that kernels for these instructions may use of this machine."""
    sets = {AVX512: [AVX2, AVX512], PORTABLE: []}.get(instructions, [instructions])
    extras = [f"AVX-512 {each.name}" for each in _EXTENSIONS if each in _extensions(instructions)]
    return f"{platform.system()} on {platform.machine()}", *(each.name for each in sets), *extras


def _extensions(instructions: InstructionSet) -> Extension:
    found = (each for each, flag in _EXTENSIONS.items() if flag in _features())
    return reduce(operator.or_, found if instructions is AVX512 else (), Extension.NONE)


def _library_types(instructions: InstructionSet) -> frozenset[torch.dtype]:
    """torch's BLAS is tuned for Intel's processors, and oneDNN has their matrix units."""
    features = _features()
    types = {torch.bfloat16} if features & {"amx_bf16", "bf16"} else set()
    types |= {torch.float16} if features & {"avx512_fp16", "amx_fp16"} else set()
    if instructions not in (AVX2, AVX512) or "GenuineIntel" in features:
        types |= {torch.float32, torch.float64}
    return frozenset(types)


@cache
def _features() -> frozenset[str]:
    with contextlib.suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    return frozenset()


@cache
def _cache_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(size.strip().removesuffix("K")), 256), 1024) << 10
    return Machine.cache_bytes
