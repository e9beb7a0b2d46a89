"""Estimates a core's running time by laying its instructions out on their engines.

An instruction starts when its inputs are written and its outputs' earlier readers are done, and
takes the first idle time of its engine from then on. That stands in for the compiler's scheduler,
and is optimistic in one way: running ahead is not limited by the room in SBUF.
"""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from accel_backend.nki.simulator.layout import reach
from accel_backend.nki.simulator.memory import Storage
from accel_backend.nki.simulator.view import View

_ACCESSES_REMEMBERED = 16


class Stage(NamedTuple):
    """Time spent on one unit, and a delay after it in which the unit is free."""

    unit: Hashable
    seconds: float
    delay: float = 0.0


class _Unit:
    """The idle periods of an engine, in order."""

    def __init__(self) -> None:
        self.starts, self.ends = [0.0], [math.inf]

    def book(self, ready: float, seconds: float) -> float:
        """Take `seconds` of idle time after `ready`, and return when the last of it ends."""
        at = bisect_right(self.ends, ready)
        if self.starts[at] < ready:
            self.starts.insert(at + 1, ready)
            self.ends.insert(at, ready)
            at += 1
        while self.starts[at] + seconds >= self.ends[at]:
            seconds = max(0.0, seconds - (self.ends.pop(at) - self.starts.pop(at)))
        self.starts[at] += seconds
        return self.starts[at]


class _Accesses:
    """When the reads, or the writes, of one storage finish. Old ones count for all its bytes."""

    def __init__(self) -> None:
        self.recent: deque[tuple[int, int, float]] = deque()
        self.older = 0.0

    def finished(self, low: int, high: int) -> float:
        time = self.older
        for start, end, finish in self.recent:
            if finish > time and start < high and low < end:
                time = finish
        return time

    def add(self, low: int, high: int, finish: float) -> None:
        if len(self.recent) == _ACCESSES_REMEMBERED:
            self.older = max(self.older, self.recent.popleft()[2])
        self.recent.append((low, high, finish))


class Timeline:
    def __init__(self) -> None:
        self.end = 0.0
        self.hbm_bytes = 0
        self._barrier = 0.0
        self._units: dict[Hashable, _Unit] = defaultdict(_Unit)
        self._reads: dict[Storage, _Accesses] = defaultdict(_Accesses)
        self._writes: dict[Storage, _Accesses] = defaultdict(_Accesses)

    def add(self, stages: Sequence[Stage], outputs: Sequence[View], inputs: Sequence[View]) -> None:
        read = [(view.storage, _byte_range(view)) for view in inputs]
        written = [(view.storage, _byte_range(view)) for view in outputs]
        time = max(
            [self._barrier]
            + [self._writes[storage].finished(*span) for storage, span in read]
            + [self._reads[storage].finished(*span) for storage, span in written]
        )
        for unit, seconds, delay in stages:
            time = self._units[unit].book(time, seconds) + delay
        for storage, span in read:
            self._reads[storage].add(*span, time)
        for storage, span in written:
            self._writes[storage].add(*span, time)
        self.end = max(self.end, time)
        self.hbm_bytes += sum(
            view.size * view.itemsize for view in (*outputs, *inputs) if not view.storage.on_chip
        )

    def barrier(self, seconds: float = 0.0) -> tuple[float, int]:
        """Let nothing that follows overlap what came before. Returns a mark for `repeat`."""
        self._barrier = self.end = self.end + seconds
        return self.end, self.hbm_bytes

    def repeat(self, mark: tuple[float, int], times: int) -> None:
        """Count all that happened since `mark` so many times, one after the other."""
        start, hbm_bytes = mark
        self.end = start + (self.end - start) * times
        self.hbm_bytes = hbm_bytes + (self.hbm_bytes - hbm_bytes) * times
        self.barrier()


def _byte_range(view: View) -> tuple[int, int]:
    """The bytes of a row that the view may touch."""
    if view.indirection:
        return 0, view.storage.row_bytes
    first = int(view.storage.on_chip)
    low, high = reach(view.shape[first:], view.strides[first:])
    start = view.offset % view.row_length
    return (start + low) * view.itemsize, (start + high + 1) * view.itemsize
