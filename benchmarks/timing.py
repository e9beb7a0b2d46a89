"""How everything is timed and weighed. It needs torch alone."""

import contextlib
import ctypes
import gc
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

Call = Callable[[], object]
Wait = Callable[[], None]

FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # seconds a call, one for each round

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def best(self) -> float:
        return min(self.samples)


def waiter(device: torch.device | str) -> Wait:
    """A function that returns once the device has finished its work."""
    return torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None


def seconds(call: Call, wait: Wait, repeats: int = 1) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def interleaved(
    contenders: Mapping[str, Call],
    wait: Wait = lambda: None,
    *,
    rounds: int = 7,
    sample_seconds: float = 0.01,
    budget_seconds: float = math.inf,
    pause_seconds: float = 0,
) -> dict[str, Timing]:
    """Time the contenders in turn, round after round, so that noise hits them alike.

    A sample is the mean of as many calls as fill `sample_seconds`. An untimed call goes before it,
    so that no contender starts from the caches of another, unless one call outlasts ten samples.
    Rounds stop early, but not before the third, when `budget_seconds` have passed.
    """
    for call in contenders.values():
        call()  # it may compile
    once = {name: seconds(call, wait) for name, call in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + budget_seconds
    with _no_garbage_collection():
        for number in range(rounds):
            if number >= FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for name, call in contenders.items():
                time.sleep(pause_seconds)
                if once[name] < 10 * sample_seconds:
                    once[name] = min(once[name], seconds(call, wait))
                samples[name].append(seconds(call, wait, math.ceil(sample_seconds / once[name])))
    return {name: Timing(tuple(taken)) for name, taken in samples.items()}


def peak_bytes(call: Call, device: torch.device | str) -> int | None:
    """The most memory that a warm call adds, results included. None if the system does not tell.

    On the CPU this is the process's resident set, so a kernel's own scratch memory counts too.
    """
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (AttributeError, OSError):
        return None
    before = _resident_peak()
    results = call()
    added = _resident_peak() - before
    del results
    return max(0, added)


def _resident_peak() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
