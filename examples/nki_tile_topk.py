"""Call topk on an SBUF tile from inside your own NKI kernel.

With the Neuron SDK this runs on the device. Without it, it runs on the simulator.
"""

import contextlib
import importlib.util

import numpy as np

from accel_backend.nki import simulated

with contextlib.nullcontext() if importlib.util.find_spec("nki") else simulated("trn2"):
    import nki
    import nki.isa as nisa
    import nki.language as nl

    from accel_backend.nki import topk


@nki.jit
def best_of_each_row(scores, k):
    rows = scores.shape[0]
    tile = nl.ndarray(scores.shape, dtype=scores.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, scores)

    best, columns = topk(tile, k)

    values = nl.ndarray((rows, k), dtype=scores.dtype, buffer=nl.shared_hbm)
    indices = nl.ndarray((rows, k), dtype=nl.uint32, buffer=nl.shared_hbm)
    nisa.dma_copy(values, best)
    nisa.dma_copy(indices, columns)
    return values, indices


if __name__ == "__main__":
    scores = np.random.default_rng(0).standard_normal((124, 16)).astype(np.float16)
    values, indices = best_of_each_row(scores, 4)
    print("row 0:  ", scores[0])
    print("values: ", values[0])
    print("indices:", indices[0])
