"""The packages that earlier processes made of a graph."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

import torch

from accel_backend.errors import BuildError
from accel_backend.options import Options
from accel_backend.planning.graph import Graph
from accel_backend.runtime import Runtimes, cache
from accel_backend.storage import codec
from accel_backend.storage.fingerprints import fingerprint, own_source
from accel_backend.storage.packages import Package
from accel_backend.torch_compat.caches import carried_artifacts, carry_artifact

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    package: Package
    is_tuned: bool  # for this very processor, thread count and compiler
    data: bytes


class PlanCache:
    """The key has what decides results. What only decides speed is noted in each entry.

    Entries live in the kernel cache, and `torch.compiler.save_cache_artifacts` carries them too.
    """

    def __init__(self, graph: Graph, text: str, options: Options, runtimes: Runtimes) -> None:
        self._runtimes = runtimes
        self._key = fingerprint(text, repr(options), own_source(), torch.__version__, _settings())
        used = runtimes.of(graph.devices)
        tuning = fingerprint([(each.target, each.features(), each.builder()) for each in used])
        self._tuning = tuning.encode()

    def entries(self) -> Iterator[Entry]:
        for path in (*cache.found([self._key], ".plan"), *carried_artifacts(self._key)):
            try:
                tuning, _, content = codec.unsealed(data := path.read_bytes()).partition(b"\n")
            except (OSError, codec.Unreadable) as error:
                log.info("passing over the cached plan %s: %s", path, error)
                continue
            if not (package := Package.from_bytes(content)).misfit(self._runtimes):
                yield Entry(package, tuning == self._tuning, data)

    def add(self, package: Package) -> None:
        self.keep(codec.sealed(self._tuning + b"\n" + package.to_bytes()))

    def keep(self, data: bytes) -> None:
        """Marks an entry as in use."""
        carry_artifact(self._key, data)
        suffix = f".{hashlib.sha256(data).hexdigest()[:8]}.plan"
        with contextlib.suppress(BuildError):  # a full disk costs the next process its warm start
            cache.fetch([self._key], suffix, lambda path: path.write_bytes(data))


def _settings() -> tuple[object, ...]:
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
    )
