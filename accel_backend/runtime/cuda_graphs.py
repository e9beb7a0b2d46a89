"""`mode="reduce-overhead"`: replays a plan's launches as one CUDA graph.

A recording belongs to the addresses of its inputs. Weights stay where they are, and torch's
allocator hands a loop the same few addresses over and over, so no input is ever copied and mutation
needs no care. Results are copied out, so a later call never overwrites them.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from accel_backend.planning.plan import Plan

log = logging.getLogger(__name__)

FEWEST_STEPS = 3  # with fewer, copying the results costs as many launches as a replay saves
MOST_RECORDINGS = 16
MOST_SEEN = 256
_WAITS_FOR_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

Function = Callable[..., Sequence[Any]]


def replayed(function: Function, plan: Plan) -> Function:
    """The plan's host function, replayed if it can be captured and has enough to gain."""
    operators = [node for node, _ in plan.eager_operators()]
    examples = [node.meta.get("val") for node in plan.demand.eager]
    devices = {x.device for x in examples if isinstance(x, torch.Tensor)}
    devices |= {launch.device for launch in plan.launches}
    if (
        len(plan.launches) + len(operators) < FEWEST_STEPS
        or [device.type for device in devices] != ["cuda"]
        or any(map(_may_synchronise, operators))
    ):
        return function
    return Replayer(function, devices.pop())


def _may_synchronise(node: Node) -> bool:
    """Nothing is known of a custom operator. Indexing waits only for the count of a mask."""
    operator: Any = node.target
    if operator.namespace != "aten":
        return True
    if "index" in operator.name():
        dtypes = (getattr(x.meta.get("val"), "dtype", None) for x in node.all_input_nodes)
        return any(dtype in (torch.bool, torch.uint8) for dtype in dtypes)
    return bool(_WAITS_FOR_DATA.intersection(operator.tags))


class Replayer:
    """Records a call whose arguments it has seen before. The first call warms the kernels up."""

    def __init__(self, function: Function, device: torch.device) -> None:
        self._function = function
        self._device = device
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}
        self._pools: dict[int, Any] = {}  # the recordings of one stream never run at once
        self._room = MOST_RECORDINGS
        self._lock = threading.Lock()

    def __call__(self, args: list[Any], *symbols: int) -> Sequence[Any]:
        with torch.cuda.device(self._device), self._lock:
            if not torch.cuda.is_current_stream_capturing():
                stream = torch.cuda.current_stream().cuda_stream
                key = (stream, *map(_identity, args))
                if key in self._seen and key not in self._recordings and self._room:
                    self._record(key, stream, args, symbols)
                if recording := self._recordings.get(key):
                    return recording.replay(args)
                if len(self._seen) >= MOST_SEEN:
                    self._seen.clear()
                self._seen.add(key)
        return self._function(args, *symbols)

    def _record(self, key: Hashable, stream: int, args: list[Any], symbols: Sequence[int]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with _capturing, torch.cuda.stream(_capture_stream(self._device)):
                graph.capture_begin(self._pools.get(stream), capture_error_mode="thread_local")
                try:
                    results = self._function(list(args), *symbols)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            log.warning("a graph cannot be captured, and is launched step by step: %s", error)
            self._room = 0
            return
        self._pools[stream] = graph.pool()
        self._recordings[key] = _Recording(graph, args, results)
        self._room -= 1


_capturing = threading.Lock()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)


def _identity(arg: Any) -> Hashable:
    if isinstance(arg, torch.Tensor):
        return arg.data_ptr(), arg.storage_offset(), arg.shape, arg.stride()
    return arg


@dataclass(frozen=True)
class _View:
    storage: int  # its address
    dtype: torch.dtype
    layout: tuple[Any, ...]  # offset, shape and strides

    def of(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class _Recording:
    """It keeps no argument alive, or the allocator could not hand out that address again."""

    def __init__(self, graph: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
        self._graph = graph
        given = {_address(x): i for i, x in enumerate(args) if isinstance(x, torch.Tensor)}
        made = {_address(x): x.untyped_storage() for x in results if isinstance(x, torch.Tensor)}
        self._aliased = {address: given[address] for address in made if address in given}
        self._made = {address: made[address] for address in made if address not in given}
        self._results = [
            _View(_address(x), x.dtype, (x.storage_offset(), x.shape, x.stride()))
            if isinstance(x, torch.Tensor)
            else x
            for x in results
        ]

    def replay(self, args: list[Any]) -> list[Any]:
        self._graph.replay()
        storages = {address: storage.clone() for address, storage in self._made.items()}
        storages |= {address: args[i].untyped_storage() for address, i in self._aliased.items()}
        args.clear()
        return [x.of(storages[x.storage]) if isinstance(x, _View) else x for x in self._results]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
