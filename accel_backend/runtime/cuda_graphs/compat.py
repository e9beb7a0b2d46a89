"""The private parts of torch that recording needs."""

import contextlib
from typing import Any

import torch

_private: Any = torch._C
copy_each = torch._foreach_copy_  # in one launch


def borrow(storage: torch.UntypedStorage) -> torch.Tensor:
    """The storage's bytes, without keeping it allocated."""
    device, size = storage.device, storage.nbytes()
    borrowed = _private._construct_storage_from_data_pointer(storage.data_ptr(), device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(borrowed)


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """Some releases of torch leave this undone when a capture fails."""
    with contextlib.suppress(RuntimeError):
        _private._cuda_endAllocateToPool(device.index, pool)
