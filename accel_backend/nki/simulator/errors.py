"""Errors that point at the kernel's line instead of the simulator's."""

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

_SIMULATOR_FOLDER = os.path.dirname(__file__) + os.sep


class SimulationError(RuntimeError):
    """A kernel did something that the chip or its compiler would refuse, or leave undefined."""


class Site(NamedTuple):
    """A line of a kernel, and the NKI function that it called."""

    filename: str
    line: int
    callee: str


def kernel_site() -> Site:
    """The innermost line on the stack that is not the simulator's own."""
    frame: FrameType = sys._getframe()
    callee = ""
    while frame.f_code.co_filename.startswith(_SIMULATOR_FOLDER) and frame.f_back:
        callee = frame.f_code.co_name
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno, callee)


def located(reason: str, site: Site | None = None) -> str:
    filename, line, callee = site or kernel_site()
    subject = f"{callee}: " if callee and not callee.startswith("_") else ""
    text = linecache.getline(filename, line).strip()
    return f"{filename}:{line}: {subject}{reason}" + (f"\n    {text}" if text else "")


def refusal(reason: str, site: Site | None = None) -> SimulationError:
    return SimulationError(located(reason, site))
