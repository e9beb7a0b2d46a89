"""Decides which calls to record, within bounds on memory."""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from accel_backend.runtime.cuda_graphs.recording import Recording, new_storages, pool_of

log = logging.getLogger(__name__)

MOST_RECORDINGS = 16
MOST_SEEN = 256
MOST_RESULT_BYTES_PER_STEP = 2 << 20  # copying more takes about as long as a launch

Function = Callable[..., Sequence[Any]]


class Replayer:
    """Records a call whose arguments it has seen before. The first call warms the kernels up."""

    def __init__(self, function: Function, device: torch.device, steps: int) -> None:
        self._function = function
        self._device = device
        self._most_result_bytes = steps * MOST_RESULT_BYTES_PER_STEP
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, Recording] = {}
        self._growths: list[int] = []  # the bytes that each recording added to the pool
        self._may_record = True
        self._lock = threading.Lock()

    def __call__(self, args: list[Any], *symbols: int) -> Sequence[Any]:
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                return self._function(args, *symbols)
            stream = torch.cuda.current_stream().cuda_stream
            key = (stream, *map(_identity, args))
            with self._lock:
                if self._may_record and key in self._seen and key not in self._recordings:
                    self._record(key, stream, args, symbols)
            if recording := self._recordings.get(key):
                return recording.replay(args)
        if not self._may_record:
            return self._function(args, *symbols)
        given = [weakref.ref(x.untyped_storage()) for x in args if isinstance(x, torch.Tensor)]
        results = self._function(args, *symbols)  # it frees arguments, and may reuse their memory
        made = new_storages(results, {each.data_ptr() for ref in given if (each := ref())})
        if sum(map(len, made.values())) <= self._most_result_bytes:
            if len(self._seen) >= MOST_SEEN:
                self._seen.clear()
            self._seen.add(key)
        return results

    def _record(self, key: Hashable, stream: int, args: list[Any], symbols: Sequence[int]) -> None:
        pool, reserved = pool_of(self._device, stream), torch.cuda.memory_reserved()
        try:
            self._recordings[key] = Recording(pool, lambda: self._function([*args], *symbols), args)
        except RuntimeError as error:
            log.warning("a graph cannot be captured, and is launched step by step: %s", error)
            self._may_record = False
            return
        # Ever larger calls cannot reuse the blocks of those before them.
        self._growths.append(max(0, torch.cuda.memory_reserved() - reserved))
        has_room = sum(self._growths) <= 2 * max(self._growths)
        self._may_record = has_room and len(self._recordings) < MOST_RECORDINGS


def _identity(arg: Any) -> Hashable:
    if isinstance(arg, torch.Tensor):
        return arg.data_ptr(), arg.storage_offset(), arg.shape, arg.stride()
    return arg
