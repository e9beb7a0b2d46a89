"""What a process that runs on the stand-in can ask of it."""

import contextlib
import ctypes
import json
from dataclasses import dataclass
from functools import cache

from tests.standin_gpu.build import LIBRARY

Work = ctypes.CFUNCTYPE(None)
_enqueued = []  # a graph may run them at any later time


@dataclass(frozen=True)
class Launch:
    """From `instructions` on, these are counts over the programs that ran."""

    name: str
    device: int
    stream: int
    programs: int
    warps: int
    shared_bytes: int
    programs_run: int
    instructions: int  # of PTX, each counted once for a whole warp
    longest_warp: int  # the most instructions that one warp executed
    barriers: int
    shuffles: int
    matrix_instructions: int
    shared_waves: int  # turns of the 32 banks of shared memory, at least
    loaded_bytes: int
    loaded_sectors: int  # of 32 bytes
    stored_bytes: int
    stored_sectors: int


@cache
def _library():
    library = ctypes.CDLL(LIBRARY)
    library.standin_take_log.restype = library.standin_profile.restype = ctypes.c_char_p
    library.standin_enqueue.argtypes = [ctypes.c_void_p, Work]
    return library


def launches():
    """Those of Triton's kernels, since this was last called."""
    return [Launch(**json.loads(line)) for line in _library().standin_take_log().splitlines()]


def profile():
    """Each instruction of the latest launch, with how often it was executed."""
    lines = (line.split(" ", 1) for line in _library().standin_profile().decode().splitlines())
    return [(text, int(count)) for count, text in lines]


@contextlib.contextmanager
def sampling(programs):
    """Runs about this many programs of each launch: for counts, with no valid result.

    With 0 a launch does nothing, and is not logged.
    """
    _library().standin_sample(programs)
    try:
        yield
    finally:
        _library().standin_sample(-1)


def synchronisations():
    return _library().standin_synchronisations()


def take_error():
    """CUDA's code for a kernel's fault, or 0. Unlike a GPU, the stand-in then works again."""
    return _library().standin_take_error()


def enqueue(stream, function):
    _enqueued.append(Work(function))
    _library().standin_enqueue(stream.cuda_stream, _enqueued[-1])
