"""The machine's limits, measured in the same run as the kernels."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contest import tensors
from benchmarks.timing import Call, interleaved, waiter

# Independent chains of multiply-adds on registers: no library's product can be faster.
MULTIPLY_ADDS = """
#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 12 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#else
enum { LANES = 4, CHAINS = 24 };
#endif
typedef float vector __attribute__((vector_size(4 * LANES)));
volatile float unknown = 0.5f;

long multiply_adds(long steps) {
    vector chains[CHAINS], factor = (vector){0} + unknown, total = {0};
    for (int i = 0; i < CHAINS; i++) chains[i] = factor + (float)i;
    for (long step = 0; step < steps; step++)
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
    for (int i = 0; i < CHAINS; i++) total += chains[i];
    volatile vector kept = total;
    return 2 * steps * CHAINS * LANES;
}
"""


def least_work(call: Call, inputs: list[torch.Tensor]) -> tuple[int, int]:
    """The bytes of the inputs and results, and the floating-point operations of the products."""
    with FlopCounterMode(display=False) as counter:
        results = call()
    return sum(each.nbytes for each in tensors([inputs, results])), counter.get_total_flops()


def readers(count: int, device: str) -> dict[str, Call]:
    """Ways to read so many bytes, in whichever level of memory holds that many."""
    memory = torch.ones(max(2, count // 4) // 2 * 2, device=device)
    first, second = memory.chunk(2)
    return {"read by sum": memory.sum, "read by dot": lambda: first @ second}


@cache
def peak_flops(device: str) -> float:
    """In float32, a second: on the CPU from a loop of multiply-adds, elsewhere from a product."""
    if device != "cpu":
        square = torch.randn(8192, 8192, device=device)
        best = interleaved({"mm": lambda: square @ square}, waiter(device))["mm"].best
        return 2 * len(square) ** 3 / best
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peak.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-x", "c", "-"]
        command = [*shlex.split(os.environ.get("CC") or "cc"), *flags, "-o", str(library)]
        subprocess.run(command, input=MULTIPLY_ADDS, text=True, check=True)
        loop = ctypes.CDLL(str(library)).multiply_adds
    loop.argtypes, loop.restype = [ctypes.c_long], ctypes.c_long
    steps = [1 << 24] * torch.get_num_threads()
    with ThreadPoolExecutor(len(steps)) as threads:

        def on_every_core() -> int:
            return sum(threads.map(loop, steps))

        return on_every_core() / interleaved({"loop": on_every_core})["loop"].best
