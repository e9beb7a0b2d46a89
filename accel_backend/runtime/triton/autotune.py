"""`mode="max-autotune"`: times a kernel's few other tilings at its first launch."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton.testing

from accel_backend.errors import BuildError
from accel_backend.runtime import Launcher, cache

log = logging.getLogger(__name__)

WARMUP_MS, MEASURED_MS = 5, 25


def tuned(
    builders: Sequence[Callable[[], Launcher]], identity: Sequence[str], device: int
) -> Launcher:
    """The first builder is the default. The winner is cached under `identity`.

    Only a kernel whose launch makes all its outputs has other tilings, so it may run again.
    """
    default = builders[0]()
    winner: Launcher | None = None

    def measure(args: Sequence[Any], record: Path) -> None:
        times = [_milliseconds(build, args) for build in builders]
        log.info("tilings took %s ms", times)
        record.write_text(str(times.index(min(times))))

    def launch(*args: Any) -> Sequence[torch.Tensor]:
        nonlocal winner
        if winner is None:
            with torch.cuda.device(device):
                if torch.cuda.is_current_stream_capturing():  # timing synchronises
                    return default(*args)
                key = [triton.__version__, *identity]
                record = cache.fetch(key, ".txt", partial(measure, args))
            winner = builders[int(record.read_text())]()
        return winner(*args)

    return launch


def _milliseconds(build: Callable[[], Launcher], args: Sequence[Any]) -> float:
    try:
        call = partial(build(), *args)
        return triton.testing.do_bench(call, WARMUP_MS, MEASURED_MS, return_mode="median")
    except BuildError as error:  # such as a tile too large for this GPU's shared memory
        log.info("a tiling is left out: %s", error)
        return math.inf
