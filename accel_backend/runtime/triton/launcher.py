"""Launches a kernel on a GPU. Triton's own dispatch costs several times as much as the launch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch

from accel_backend.errors import BuildError
from accel_backend.runtime import Launcher
from accel_backend.runtime.triton.blueprint import Blueprint, Parameter
from accel_backend.runtime.triton.compat.compiler import compile_for, load
from accel_backend.runtime.triton.direct import direct_launch
from accel_backend.torch_compat import current_cuda_device, empty_strided_cuda

MOST_REMEMBERED_SIZES = 1024


def gpu_launcher(blueprint: Blueprint, device: int) -> Launcher:
    """Builds now for all sizes. An unaligned tensor needs another build, so a call can fail too."""
    with _building(blueprint):
        module = blueprint.module()
    kernel = getattr(module, blueprint.name)

    @cache
    def build(parameters: tuple[Parameter, ...]) -> Callable[..., None]:
        with _building(blueprint), torch.cuda.device(device):
            return load(compile_for(kernel, parameters, module.OPTIONS, arch=None), device)

    @lru_cache(MOST_REMEMBERED_SIZES)
    def build_for(sizes: tuple[int, ...], unaligned: tuple[int, ...]) -> Callable[..., None]:
        return build(blueprint.parameters(sizes, unaligned))

    def from_another_device(*args: Any) -> Sequence[torch.Tensor]:
        with torch.cuda.device(device):
            return names["launch"](*args)

    names: dict[str, Any] = {
        "torch": torch,
        "DEVICE": device,
        "current_device": current_cuda_device,
        "from_another_device": from_another_device,
        "empty": empty_strided_cuda,
        "build_for": build_for,
        "failure": partial(_failure, blueprint),
    }
    for parameters in blueprint.foreseen():
        build(parameters)
    exec(compile(direct_launch(blueprint), f"<launch of {blueprint.name}>", "exec"), names)
    return names["launch"]


@contextlib.contextmanager
def _building(blueprint: Blueprint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton's passes, ptxas and the driver each have their own
        raise _failure(blueprint, error) from error


def _failure(blueprint: Blueprint, error: Exception) -> BuildError:
    return BuildError(f"Triton failed with {type(error).__name__}\n{error}", kernel=blueprint.name)
