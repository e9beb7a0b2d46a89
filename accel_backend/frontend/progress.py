"""A step of compiling that takes long says what it is."""

import contextlib
import logging
import threading
from collections.abc import Iterator

log = logging.getLogger(__name__)

PATIENCE = 10.0  # seconds


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    timer = threading.Timer(PATIENCE, log.warning, ("accel is still %s", what))
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # no thread is to be had
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
