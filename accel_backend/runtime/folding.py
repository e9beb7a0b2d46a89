"""Keeps what has been made from frozen inputs, for as long as those inputs live."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from accel_backend.errors import BuildError
from accel_backend.planning.plan import Call, Launch
from accel_backend.runtime import Launcher
from accel_backend.runtime.checks import NotAsTraced
from accel_backend.runtime.host import Function, Host
from accel_backend.runtime.routine import Routine
from accel_backend.torch_compat import version_of

_lock = threading.RLock()
_serials = itertools.count()
_serial_of = WeakIdKeyDictionary()  # unlike an id, it is never used again
_launched: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()


class _Entry(NamedTuple):
    results: Sequence[Any]
    stamps: list[tuple[int, int]]
    watchers: list[weakref.ref[torch.Tensor]]


class Folding:
    """Runs a plan's frozen work ahead of the rest, and hands on the results.

    One graph serves every module of a kind, so there are results for each set of inputs. They are
    made again after the changes that cost nothing to notice, such as `load_state_dict`.
    """

    def __init__(self, once: Routine, launchers: Mapping[Launch, Launcher]) -> None:
        places = {each.name: place for place, each in enumerate(once.plan.graph.inputs)}
        self._places = [places[name] for name in once.inputs]
        self._fold = Host(once.plan, launchers, True, routine=once).function(_shared)
        self._entries: dict[tuple[int, ...], _Entry] = {}

    def before(self, rest: Function, unfolded: Host) -> Function:
        """If the frozen work fails, the whole plan is run, whose host knows what to do then."""
        whole = cache(unfolded.function)

        def function(arguments: list[Any], *symbols: int) -> Sequence[Any]:
            try:
                arguments += self._results([*map(arguments.__getitem__, self._places)])
            except (BuildError, NotAsTraced):
                return whole()(arguments, *symbols)
            return rest(arguments, *symbols)

        return function

    def _results(self, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        key, stamps = tuple(map(id, inputs)), [*map(_stamp, inputs)]
        if (entry := self._entries.get(key)) and entry.stamps == stamps:
            return entry.results
        with _lock:
            if not (entry := self._entries.get(key)) or entry.stamps != stamps:
                forget = _forgetting(weakref.ref(self), key)
                watchers = [weakref.ref(x, forget) for x in inputs]
                entry = self._entries[key] = _Entry(self._fold([*inputs]), stamps, watchers)
            return entry.results


def _shared(step: Launch | Call, launcher: Callable[..., Any]) -> Callable[..., Any]:
    """A model has a plan for each of many shapes, which need only one packed copy of a weight."""
    if isinstance(step, Call):
        return launcher

    def launch(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        given = tuple((_serial_of.setdefault(x, next(_serials)), _stamp(x)) for x in inputs)
        keys = [
            (step.source, step.device, given, number, x.shape, x.strides)
            for number, x in enumerate(step.outputs)
        ]
        results = [x for x in map(_launched.get, keys) if x is not None]
        if len(results) < len(keys):
            results = launcher(*inputs)
            _launched.update(zip(keys, results, strict=True))
        return results

    return launch


def _stamp(x: torch.Tensor) -> tuple[int, int]:
    return x.data_ptr(), version_of(x)


def _forgetting(owner: weakref.ref[Folding], key: tuple[int, ...]) -> Callable[[object], None]:
    def forget(_: object) -> None:
        if folding := owner():
            folding._entries.pop(key, None)

    return forget
