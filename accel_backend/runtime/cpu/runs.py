"""Calls a run of kernels at once, through `run_launches` in `accel/run.h`."""

import contextlib
import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from accel_backend.errors import IndexOutOfRange
from accel_backend.planning.plan import Launch
from accel_backend.runtime import Launcher
from accel_backend.runtime.buffers import shared_buffers
from accel_backend.runtime.cpu.launcher import run_source
from accel_backend.runtime.runs import NativeLauncher, Run
from accel_backend.torch_compat import empty_strided_cpu

OUT_OF_RANGE = 1


class Workspace(ctypes.Structure):
    _fields_ = (
        *(("scratch", ctypes.c_void_p), ("scratch_bytes", ctypes.c_int64)),
        *(("buffers", ctypes.c_void_p), ("buffer_bytes", ctypes.c_int64)),
        ("failed", ctypes.c_int64),
    )


# All plans share them, and there are as many as there have been calls at one time.
_idle: list[Workspace] = []


def release_workspaces() -> None:
    """Frees the memory that is kept between calls."""
    free = ctypes.CDLL(None).free
    with contextlib.suppress(IndexError):
        while workspace := _idle.pop():
            free(ctypes.c_void_p(workspace.scratch))
            free(ctypes.c_void_p(workspace.buffers))


@dataclass(frozen=True, eq=False)
class CpuLauncher(NativeLauncher):
    alone: Launcher
    library: ctypes.CDLL

    def __call__(self, *arguments: object) -> Sequence[torch.Tensor]:
        return self.alone(*arguments)

    def joined(self, run: Run, launchers: Mapping[Launch, Any]) -> Launcher:
        sizes, buffer_of = shared_buffers(run)
        symbols = list(dict.fromkeys(each for launch in run.launches for each in launch.symbols))
        tensors = [*run.inputs, *(each.name for each in run.results)]
        given = len(tensors) + len(symbols)
        places = {name: place for place, name in enumerate(tensors)}
        places |= {name: given + buffer for name, buffer in buffer_of.items()}
        table = [len(run.launches), given, len(sizes)]
        for launch in run.launches:
            addresses = (run.addresses[x.name] for x in (*launch.inputs, *launch.allocated))
            arguments = [(places[root], offset) for root, offset in addresses]
            arguments += [(len(tensors) + symbols.index(each), 0) for each in launch.symbols]
            entry = ctypes.cast(launchers[launch].library.launch_in_run, ctypes.c_void_p).value
            table += [entry or 0, len(arguments), *(n for pair in arguments for n in pair)]
        names: dict[str, Any] = {
            "__name__": __name__,
            "torch": torch,
            "empty_strided": empty_strided_cpu,
            "pack": struct.Struct(f"{given + len(sizes)}q").pack,
            "call": _caller(self.library, struct.pack(f"{len(table)}q", *table), run.launches),
        }
        exec(run_source(run, symbols, sizes), names)
        return names["run"]


def _caller(
    library: ctypes.CDLL, table: bytes, launches: Sequence[Launch]
) -> Callable[[bytes], None]:
    run_launches = library.run_launches

    def call(values: bytes) -> None:
        try:
            workspace = _idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            if status := run_launches(
                table, values, torch.get_num_threads(), ctypes.byref(workspace)
            ):
                _fail(status, launches[workspace.failed])
        finally:
            _idle.append(workspace)

    return call


def _fail(status: int, launch: Launch) -> NoReturn:
    if status == OUT_OF_RANGE:
        raise IndexOutOfRange(f"index out of range in {launch.name}")
    raise torch.OutOfMemoryError(f"not enough memory for the scratch space of {launch.name}")
