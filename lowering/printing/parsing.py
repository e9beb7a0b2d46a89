"""Parsing Python while other threads may do so too.

Before 3.11.8, Python 3.11 has one depth counter for all the threads that build a syntax tree. A
garbage collection during one parse can let another run, and the first then raises `SystemError`
(python/cpython#106905).
"""

import ast
import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

_IS_FRAGILE = (3, 11) <= sys.version_info < (3, 11, 8)
_lock = threading.RLock()  # or one thread would resume collections under another


def parse(source: str) -> ast.Module:
    with undisturbed():
        return ast.parse(source)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For a library's code that parses."""
    with contextlib.ExitStack() as stack:
        if _IS_FRAGILE:
            stack.enter_context(_lock)
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()
        yield
