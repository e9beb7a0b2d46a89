"""Wraps a few lines of NKI in a kernel, so that a test states only what it is about."""

import textwrap

import numpy as np

from accel_backend.nki.simulator.modules import load_source

HEADER = """\
import nki
import nki.isa as nisa
import nki.language as nl

INF = float("inf")
NAN = float("nan")

def empty(shape=(8, 16), dtype=nl.float32, buffer=nl.sbuf):
    return nl.ndarray(shape, dtype, buffer)

def full(value, shape=(8, 16), dtype=nl.float32, buffer=nl.sbuf):
    tile = nl.ndarray(shape, dtype, buffer)
    nisa.memset(tile, value)
    return tile

@nki.jit
def kernel(x, y):
    a = empty()
    b = empty()
    out = empty()
    nisa.dma_copy(a, x)
    nisa.dma_copy(b, y)
"""
STORE_OUT = """
    result = nl.ndarray(out.shape, out.dtype, nl.shared_hbm)
    nisa.dma_copy(result, out)
    return result
"""

X, Y = np.random.default_rng(0).standard_normal((2, 8, 16), np.float32)


def kernel_source(snippet, ending=STORE_OUT):
    """A snippet sees `x` and `y` in HBM, and their copies `a` and `b`. It sets `out`."""
    return HEADER + textwrap.indent(textwrap.dedent(snippet).strip("\n"), "    ") + ending


def simulated_kernel(snippet, chip="trn2", ending=STORE_OUT):
    return load_source(kernel_source(snippet, ending), "snippet.py", chip).kernel
