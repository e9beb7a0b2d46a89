"""Kernels rely on what tracing predicted, and Dynamo guards only the inputs of a forward graph."""

import torch

from accel_backend.torch_compat import has_no_memory

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class NotAsTraced(Exception):
    """A tensor has another shape, type or device than its kernel was made for."""


def as_traced(
    x: torch.Tensor,
    dtype: torch.dtype,
    device: torch.device,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    may_copy: bool = True,
) -> torch.Tensor:
    """The tensor, or its values in memory that is laid out as predicted."""
    if type(x) not in _PLAIN or x.layout is not torch.strided:
        raise NotAsTraced(f"a {type(x).__name__} that is not a plain, strided tensor")
    if x.dtype is not dtype or x.shape != shape or x.device != device:
        found = _described(x.dtype, x.device, x.shape)
        raise NotAsTraced(f"{found}, and tracing predicted {_described(dtype, device, shape)}")
    # Only complex types can carry the conjugate bit, and no kernel reads them.
    if not (x.is_neg() or has_no_memory(x)):
        if x.stride() == strides:
            return x
        if all(n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True)):
            return x
    if not may_copy:
        raise NotAsTraced("a tensor to write into, which is not laid out as tracing predicted")
    return _copied(x, strides)


def assert_shape(x: torch.Tensor, shape: tuple[int, ...], maker: str) -> None:
    if x.shape != shape:
        raise RuntimeError(
            f"Runtime assertion failed: {maker} gave the shape {list(x.shape)}, "
            f"and the compiled program needs {list(shape)}"
        )


def _copied(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    repeated = [dim for dim, stride in enumerate(strides) if not stride and x.shape[dim] > 1]
    if any(x.stride(dim) for dim in repeated) and not has_no_memory(x):
        raise NotAsTraced("a tensor with distinct elements, where tracing predicted a broadcast")
    distinct = x[tuple(slice(None if stride else 1) for stride in strides)]
    copy = torch.empty_strided(distinct.shape, strides, dtype=x.dtype, device=x.device)
    return copy.copy_(distinct).expand(x.shape)


def _described(dtype: torch.dtype, device: torch.device, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)} on {device}"
