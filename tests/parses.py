"""Shows which parses a garbage collection, and so another thread, could interrupt."""

import ast
import contextlib
import gc
import sys
from pathlib import Path

import torch

TORCH = Path(torch.__file__).parent


@contextlib.contextmanager
def parses_interrupted():
    """Collections come often, and each one inside a parse parses too, as another thread might.

    Dynamo's parses are spared, since accel cannot protect them.
    """

    def interrupt(phase, _):
        frame = sys._getframe(1)
        is_parsing = frame.f_code is ast.parse.__code__
        if is_parsing and not Path(frame.f_back.f_code.co_filename).is_relative_to(TORCH):
            ast.parse("0")

    thresholds = gc.get_threshold()
    gc.callbacks.append(interrupt)
    gc.set_threshold(20, 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(interrupt)
