"""Runs tasks in other processes, so that none outlasts a deadline or spoils those after it."""

import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

_context = multiprocessing.get_context("forkserver")  # CUDA does not survive a plain fork


@dataclass(frozen=True)
class Failure:
    reason: str


def preload(*modules: str) -> None:
    """Imports them once for all the workers to come."""
    _context.set_forkserver_preload([*modules])


def outcomes(
    work: Callable[[str], Any], tasks: Iterable[str], workers: int, deadline: float
) -> Iterator[tuple[str, Any]]:
    """Each task that ends by the deadline, on `time.monotonic`, with its result or a `Failure`.

    A worker that has failed is replaced, since a fault on a GPU ends its CUDA context.
    """
    waiting, idle = deque(tasks), list[_Worker]()
    busy: dict[Any, tuple[_Worker, str]] = {}
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < workers:
                worker, task = idle.pop() if idle else _Worker(work), waiting.popleft()
                busy[worker.pipe] = worker, task
                worker.pipe.send(task)
            for pipe in wait(busy, deadline - time.monotonic()):
                worker, task = busy.pop(pipe)
                if isinstance(result := worker.receive(), Failure):
                    worker.stop()
                else:
                    idle.append(worker)
                yield task, result
    finally:
        for worker, _ in busy.values():
            worker.stop(patience=0)
        for worker in idle:
            worker.stop()


class _Worker:
    def __init__(self, work: Callable[[str], Any]) -> None:
        self.pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(work, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return Failure(f"its process ended with status {self._process.exitcode}")

    def stop(self, patience: float = 2) -> None:
        self.pipe.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def _serve(work: Callable[[str], Any], pipe: Connection) -> None:
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(work(task))
        except Exception as error:
            traceback.print_exc(limit=-3)
            pipe.send(Failure(f"{type(error).__name__}: {error}".partition("\n")[0]))
