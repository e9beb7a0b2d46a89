"""The fixed costs: the first call in a new process, and the overhead of each later call."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.contest import Entry, Record, Settings, contest
from benchmarks.timing import seconds, waiter
from benchmarks.workloads import WORKLOADS

STARTED = ("sampling", "filtered_search")


def overhead() -> Iterator[Entry]:
    yield Entry("tiny_where", partial(_tiny, lambda x: torch.where(x > 0, x, 0.0)))
    yield Entry("tiny_topk", partial(_tiny, lambda x: (x * 2).topk(2)))


def _tiny(fn: object, settings: Settings) -> Record:
    return contest(settings.calls(fn, [torch.randn(2, 8)]), settings)


def startup() -> Iterator[Entry]:
    return (Entry(name, partial(_first_calls, name)) for name in STARTED)


def _first_calls(workload: str, settings: Settings) -> Record:
    """Each compiler starts twice: with empty caches, and with what the first start left."""
    record: Record = {"cold_seconds": {}, "cached_seconds": {}}
    for compiler in list(settings.compilers())[1:]:
        arguments = [compiler, workload, settings.device, str(settings.scale)]
        with tempfile.TemporaryDirectory() as folder:
            for times in record.values():
                finished = subprocess.run(
                    [sys.executable, "-m", __name__, *arguments],
                    cwd=Path(__file__).parents[1],
                    env=os.environ | caches_in(folder) | {"TMPDIR": folder},
                    stdout=subprocess.PIPE,
                    text=True,
                    check=True,
                )
                times[compiler] = float(finished.stdout.split()[-1])
    return record


def caches_in(folder: str) -> dict[str, str]:
    names = ("ACCEL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    return {name: os.path.join(folder, name.lower()) for name in names}


@torch.no_grad()
def _time_first_call(compiler: str, workload: str, device: str, scale: str) -> float:
    """From `torch.compile` to the first result, with the imports that they cause."""
    fn, inputs = WORKLOADS[workload].build(float(scale))
    inputs = tuple(tensor.to(device) for tensor in inputs)
    compile_with = Settings(device).compilers()[compiler]
    return seconds(lambda: compile_with(fn)(*inputs), waiter(device))


if __name__ == "__main__":
    print(_time_first_call(*sys.argv[1:]))
