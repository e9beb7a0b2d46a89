"""A captured call, and the memory that all those of a stream share."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from accel_backend.runtime.cuda_graphs import compat

_one_capture_at_a_time = threading.Lock()


class Pool:
    """The recordings of one stream never run at once, and none keeps anything between replays.

    So they all work in the same memory, and need as much as the largest of them.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()  # held from a replay until its results have been copied out
        self._device = device
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # the memory lives while one does
        self._broken: list[Any] = []  # torch's allocators may still point to them

    def capture(self, run: Callable[[], Any]) -> tuple[Any, Any]:
        """The graph and what `run` returned, or `RuntimeError` with torch's state as it was."""
        graph, sharer = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        handle = sharer.pool() if sharer else torch.cuda.graph_pool_handle()
        with _one_capture_at_a_time, torch.cuda.stream(self._stream):
            graph.capture_begin(handle, capture_error_mode="thread_local")
            try:
                results = run()
            finally:
                self._end(graph, handle)
        self._graphs.add(graph)
        return graph, results

    def _end(self, graph: Any, handle: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # an operator waited for the GPU
            self._broken.append(graph)
            self._graphs.clear()
            compat.stop_allocating_to(handle, self._device)
            # The random generators take a capture to be under way until one ends well.
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            trivial.capture_end()
            raise


@cache
def pool_of(device: torch.device, stream: int) -> Pool:
    return Pool(device)


@dataclass(frozen=True)
class _View:
    storage: int  # its address
    dtype: torch.dtype
    layout: tuple[Any, ...]  # offset, shape and strides

    def of(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class Recording:
    """It keeps no argument and no result alive, so their addresses can be handed out again."""

    def __init__(self, pool: Pool, run: Callable[[], Sequence[Any]], args: Sequence[Any]) -> None:
        self._lock = pool.lock
        with self._lock:
            self._graph, results = pool.capture(run)
            self._given = {
                _address(x): i for i, x in enumerate(args) if isinstance(x, torch.Tensor)
            }
            made = new_storages(results, set(self._given))
            self._made = {address: compat.borrow(storage) for address, storage in made.items()}
            self._results = [
                _View(_address(x), x.dtype, (x.storage_offset(), x.shape, x.stride()))
                if isinstance(x, torch.Tensor)
                else x
                for x in results
            ]

    def replay(self, args: list[Any]) -> list[Any]:
        copies = {address: torch.empty_like(source) for address, source in self._made.items()}
        with self._lock:
            self._graph.replay()
            if copies:
                compat.copy_each([*copies.values()], [*self._made.values()])

        def result(view: _View) -> torch.Tensor:
            owner = (
                copies[view.storage] if view.storage in copies else args[self._given[view.storage]]
            )
            return view.of(owner.untyped_storage())

        results = [result(x) if isinstance(x, _View) else x for x in self._results]
        args.clear()
        return results


def new_storages(results: Sequence[Any], given: set[int]) -> dict[int, torch.UntypedStorage]:
    """Those of the results that are not at the given addresses, by address."""
    tensors = (x for x in results if isinstance(x, torch.Tensor))
    return {_address(x): x.untyped_storage() for x in tensors if _address(x) not in given}


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
