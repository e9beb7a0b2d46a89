"""The machine's limits, measured in the same run as the kernels."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from accel_backend.runtime.cpu import compiler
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
_peaks: dict[str, float] = {}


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


def peak_flops(device: str) -> float:
    """In float32, a second. Noise only ever lowers it, so this is the best seen in the run."""
    work = _multiply_adds() if device == "cpu" else _product(device)
    best = interleaved({"work": work}, waiter(device))["work"].best
    _peaks[device] = max(_peaks.get(device, 0.0), work() / best)
    return _peaks[device]


def _product(device: str) -> Callable[[], int]:
    square = torch.randn(8192, 8192, device=device)
    return lambda: 2 * len(square) * (square @ square).numel()


@cache
def _multiply_adds() -> Callable[[], int]:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peak.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-x", "c", "-"]
        command = [*compiler.command(), *flags, "-o", str(library)]
        subprocess.run(command, input=MULTIPLY_ADDS, text=True, check=True)
        loop = ctypes.CDLL(str(library)).multiply_adds
    loop.argtypes, loop.restype = [ctypes.c_long], ctypes.c_long
    steps = [1 << 23] * torch.get_num_threads()
    threads = ThreadPoolExecutor(len(steps))
    return lambda: sum(threads.map(loop, steps))
