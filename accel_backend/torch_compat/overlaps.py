"""Notices when an input that a graph writes shares memory with another.

AOTAutograd allows for that only if it is so in the call that is traced, and no guard sees it later.
A kernel that writes in place would then read what it has already overwritten.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors

MOST_REMEMBERED = 1024


class Watched(NamedTuple):
    """Places among a function's arguments."""

    tensors: tuple[int, ...] = ()
    written: tuple[int, ...] = ()

    @classmethod
    def of(cls, examples: Sequence[Any], written: tuple[int, ...]) -> "Watched":
        return cls(tuple(place for place, x in enumerate(examples) if _has_memory(x)), written)


def unless_overlapping(
    function: Callable[..., Any], otherwise: Callable[..., Any], watched: Watched
) -> Callable[..., Any]:
    places, written = watched
    if len(places) < 2:
        return function
    tensors_of, storage_of = itemgetter(*places), torch.Tensor.untyped_storage
    overlaps = _Overlaps({number for number, place in enumerate(places) if place in written})

    def call(*args: Any) -> Any:
        tensors = tensors_of(args)
        if len({*map(storage_of, tensors)}) < len(tensors) and overlaps(tensors):
            return otherwise(*args)
        return function(*args)

    return call


class _Overlaps:
    """By the test that tracing uses. That compares all pairs, so its answers are kept."""

    def __init__(self, written: set[int]) -> None:
        self._written = written
        self._answers: dict[Any, bool] = {}

    def __call__(self, tensors: Sequence[torch.Tensor]) -> bool:
        sharing = defaultdict(list)
        for number, x in enumerate(tensors):
            sharing[x.untyped_storage()].append(number)
        groups = (g for g in sharing.values() if g[1:] and not self._written.isdisjoint(g))
        return any(self._within(group, [tensors[n] for n in group]) for group in groups)

    def _within(self, group: list[int], tensors: list[torch.Tensor]) -> bool:
        key = (*group, *((x.storage_offset(), x.shape, x.stride()) for x in tensors))
        if (answer := self._answers.get(key)) is None:
            if len(self._answers) >= MOST_REMEMBERED:
                self._answers.clear()
            found = compute_overlapping_tensors(tensors, symbolic=False)
            answer = self._answers[key] = any(group[each] in self._written for each in found)
        return answer


def _has_memory(x: Any) -> bool:
    """Of its own, unlike a subclass, a sparse tensor or one on a lazy device."""
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_nested
    return is_plain and (x.is_cpu or x.is_cuda) and torch._C._has_storage(x)
