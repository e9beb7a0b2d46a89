"""Lets a forked child use OpenMP, whose threads a fork leaves behind.

A child that enters a parallel region waits forever for its parent's threads. Kernels start those
threads, and use them, at sizes where eager does not. So they are ended before each fork, and
whichever process next needs threads starts its own.
"""

import ctypes
import os
import threading

import torch

_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft, which keeps the thread count
_once = threading.Lock()


def make_safe_to_fork(kernel: ctypes.CDLL) -> None:
    """The OpenMP runtime is found through a kernel that links to it."""
    if not hasattr(kernel, "omp_get_thread_num") or not _once.acquire(blocking=False):
        return
    if pause := getattr(kernel, "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))
    else:  # before OpenMP 5
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
