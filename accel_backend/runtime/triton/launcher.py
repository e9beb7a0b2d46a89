"""Launches a kernel on a GPU. Triton's own dispatch costs several times as much as the launch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch

from accel_backend.errors import BuildError
from accel_backend.runtime import Launcher
from accel_backend.runtime.triton.blueprint import ALIGNMENT, Blueprint, Parameter
from accel_backend.runtime.triton.compat.compiler import compile_for, load

MOST_REMEMBERED_SIZES = 1024


def gpu_launcher(blueprint: Blueprint, device: int) -> Launcher:
    """Builds now for all sizes. An unaligned tensor needs another build, so a call can fail too."""
    with _building(blueprint):
        module = blueprint.module()
    kernel = DirectKernel(blueprint, getattr(module, blueprint.name), module.OPTIONS, device)
    vars(module).update({blueprint.name: kernel, "OPTIONS": {}})
    return on_device(module.launch, device)


def on_device(launcher: Launcher, device: int) -> Launcher:
    current_device = torch.cuda.current_device

    def launch(*args: Any) -> Sequence[torch.Tensor]:
        if current_device() == device:
            return launcher(*args)
        with torch.cuda.device(device):
            return launcher(*args)

    return launch


class DirectKernel:
    """Takes the place of a `triton.jit` function, and is called like it: `kernel[grid](*args)`."""

    def __init__(self, blueprint: Blueprint, kernel: Any, options: dict[str, Any], device: int):
        @cache
        def build(parameters: tuple[Parameter, ...]) -> Callable[..., None]:
            with _building(blueprint), torch.cuda.device(device):
                return load(compile_for(kernel, parameters, options, arch=None), device)

        @lru_cache(MOST_REMEMBERED_SIZES)
        def choose(sizes: tuple[int, ...], unaligned: tuple[int, ...]) -> Callable[..., None]:
            return build(blueprint.parameters(sizes, unaligned))

        for parameters in blueprint.foreseen():
            build(parameters)
        self._blueprint, self._choose, self._buffers = blueprint, choose, len(blueprint.buffers)

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, grid[0])

    def _launch(self, programs: int, *args: Any) -> None:
        buffers, sizes = args[: self._buffers], args[self._buffers :]
        addresses = [0 if type(x) is float else x.data_ptr() for x in buffers]
        unaligned: tuple[int, ...] = ()
        if math.gcd(*addresses) % ALIGNMENT:
            unaligned = tuple(i for i, address in enumerate(addresses) if address % ALIGNMENT)
        launch = self._choose(sizes, unaligned)
        for place in self._blueprint.by_value:
            addresses[place] = buffers[place]
        try:
            launch(programs, *addresses, *sizes)
        except RuntimeError as error:  # the driver refuses it, as for too many programs
            raise _failure(self._blueprint, error) from error


@contextlib.contextmanager
def _building(blueprint: Blueprint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton's passes, ptxas and the driver each have their own
        raise _failure(blueprint, error) from error


def _failure(blueprint: Blueprint, error: Exception) -> BuildError:
    return BuildError(f"Triton failed with {type(error).__name__}\n{error}", kernel=blueprint.name)
