"""The cores of one launch. They take turns, so that a run is deterministic."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from accel_backend.nki.simulator.errors import Site, refusal


@dataclass
class Loop:
    """One run of a rolled loop."""

    trips: int
    site: Site


def check_same_control_flow(loops_by_core: Sequence[Sequence[Loop]]) -> None:
    """Cores that branch differently may deadlock on a chip, and its compiler does not check."""
    for loops in zip_longest(*loops_by_core):
        if len({loop and loop.trips for loop in loops}) > 1:
            counts = (f"makes {loop.trips} trips" if loop else "never gets here" for loop in loops)
            raise refusal(
                "the cores must follow the same control flow, but "
                + " and ".join(f"core {core} {count}" for core, count in enumerate(counts)),
                next(filter(None, loops)).site,
            )


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._shared: list[np.ndarray] = []
        self._mail: dict[Hashable, deque[Any]] = defaultdict(deque)
        self._baton = threading.Condition()
        self._turn = 0

    def shared_bytes(self, number: int, size: int) -> np.ndarray:
        """The `number`th allocation in shared HBM, which is the same memory on every core."""
        if number == len(self._shared):
            self._shared.append(np.zeros(size, np.uint8))
        if self._shared[number].size != size:
            raise refusal("the cores must allocate the same tensors in shared HBM, in one order")
        return self._shared[number]

    def run(self, bodies: Sequence[Callable[[], Any]]) -> list[Any]:
        """Run one body on each core."""
        if self.size == 1:
            return [bodies[0]()]
        results: list[Any] = [None] * self.size
        errors: list[BaseException] = []

        def run_core(core: int) -> None:
            with self._baton:
                self._baton.wait_for(lambda: self._turn in (core, -1))
                try:
                    results[core] = None if errors else bodies[core]()
                except BaseException as error:
                    errors.append(error)
                self._turn = -1  # whichever core is left runs on
                self._baton.notify()

        second = threading.Thread(target=run_core, args=(1,), daemon=True)
        second.start()
        run_core(0)
        second.join()
        if errors:
            raise errors[0]
        return results

    def send(self, sender: int, receiver: int, channel: Hashable, message: Any) -> None:
        self._mail[sender, receiver, channel].append(message)

    def receive(self, sender: int, receiver: int, channel: Hashable) -> Any:
        """Take a message, giving the other core a turn to send it if need be."""
        mailbox = self._mail[sender, receiver, channel]
        if not mailbox and self.size > 1 and self._turn == receiver:
            self._turn = 1 - receiver
            self._baton.notify()
            self._baton.wait_for(lambda: self._turn in (receiver, -1))
        if not mailbox:
            raise refusal(f"core {receiver} would wait forever for core {sender}")
        return mailbox.popleft()
