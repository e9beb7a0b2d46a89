"""The NEON build, cross-compiled and emulated: Debian's gcc-aarch64-linux-gnu and qemu-user."""

import shutil
import subprocess

import pytest
import torch

from accel_backend.runtime import cpu
from accel_backend.runtime.cpu import compiler, processor
from lowering.targets.cpu import HEADERS, Machine
from tests.cpu.regimes import REGIMES, run

TOOLS = COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {' and '.join(TOOLS)}"),
]

# The buffers come in on the standard input, and go out again with the results in them.
MAIN = """
#include <stdio.h>
int main(void) {{
    size_t sizes[] = {{{sizes}}}, count = sizeof sizes / sizeof *sizes;
    void *buffers[count];
    for (size_t i = 0; i < count; i++) fread(buffers[i] = malloc(sizes[i]), 1, sizes[i], stdin);
    int status = {name}({arguments}, 1);
    for (size_t i = 0; i < count; i++) fwrite(buffers[i], 1, sizes[i], stdout);
    return status;
}}
"""


def emulated(program, executable):
    def launch(*inputs):
        outputs = [
            torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype)
            for buffer in program.kernel.outputs
        ]
        raw = [
            torch.empty(0, dtype=torch.uint8).set_(t.untyped_storage())[
                t.storage_offset() * t.itemsize :
            ]
            for t in (*inputs, *outputs)
        ]
        main = MAIN.format(
            name=program.name,
            sizes=", ".join(str(len(each)) for each in raw),
            arguments=", ".join(f"buffers[{i}]" for i in range(len(raw))),
        )
        flags = [flag for flag in compiler.FLAGS if flag != "-shared"]
        build = [COMPILER, *flags, f"-I{HEADERS}", "-static", "-x", "c", "-", "-lm", "-o"]
        subprocess.run([*build, executable], input=(program.source + main).encode(), check=True)
        sent = torch.cat(raw).numpy().tobytes()
        done = subprocess.run([EMULATOR, executable], input=sent, capture_output=True, check=True)
        received = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
        for each, content in zip(raw, received.split([len(each) for each in raw])):
            each.copy_(content)
        return outputs

    return launch


@pytest.mark.parametrize("name", REGIMES)
def test_regime(name, monkeypatch, tmp_path):
    def load(_, programs):
        return [emulated(program, tmp_path / "kernel") for program in programs]

    machine = Machine(processor.NEON.vector_bytes, processor.NEON.registers, threads=2)
    monkeypatch.setattr(cpu, "host_machine", lambda _: machine)
    monkeypatch.setattr(cpu.CpuRuntime, "load", load)
    run(*REGIMES[name].build(), REGIMES[name].exact)
