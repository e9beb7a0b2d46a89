"""What generated kernels do in more than an instruction or two: products, transposes, counters."""

import nki.isa as nisa
import nki.language as nl


def matmul(
    result: nl.NkiTensor, stationary: list[nl.NkiTensor], moving: list[nl.NkiTensor], add: bool
) -> None:
    """Write, or `add`, the sum of `stationary[i].T @ moving[i]` to an SBUF tile."""
    rows, width = result.shape
    for start in range(0, width, 512):  # a bank of PSUM at a time
        count = min(512, width - start)
        columns = nl.ds(start, count)
        bank = nl.ndarray((rows, count), nl.float32, nl.psum)
        for step in range(len(moving)):
            nisa.nc_matmul(bank, stationary[step], moving[step][:, columns], accumulate=step > 0)
        if add:
            nisa.tensor_tensor(result[:, columns], result[:, columns], bank, nl.add)
        else:
            nisa.activation(result[:, columns], nl.copy, bank)


def load_transposed(tile: nl.NkiTensor, source: nl.NkiTensor) -> None:
    """Fill a `[p, n]` tile from a `[n, p]` window on HBM."""
    if nisa.get_nc_version() != nisa.nc_version.gen2:
        nisa.dma_transpose(tile, source)
    else:  # trn1 has no DMA transpose, and its tensor engine corrupts tiles that hold NaN
        rows, width = tile.shape
        for start in range(0, width, 128):
            count = min(128, width - start)
            block = nl.ndarray((count, rows), tile.dtype)
            nisa.dma_copy(block, source[start : start + count])
            for i in range(0, count, 32):
                for j in range(0, rows, 32):
                    height, across = min(32, count - i), nl.ds(j, min(32, rows - j))
                    target = tile[across, nl.ds(start + i, height)]
                    nisa.nc_transpose(target, block[i : i + height, across])


def add_multiple(total: nl.NkiTensor, counts: nl.NkiTensor, factor: int) -> None:
    """`total += counts * factor`, on GpSimd: only there are integers exact past 2**24."""
    term = nl.ndarray(total.shape, nl.int32)
    nisa.tensor_copy(term, counts, engine=nisa.engine.gpsimd)
    if factor != 1:
        factors = nl.ndarray(total.shape, nl.int32)
        nisa.memset(factors, factor, engine=nisa.engine.gpsimd)
        nisa.tensor_tensor(term, term, factors, nl.multiply, engine=nisa.engine.gpsimd)
    nisa.tensor_tensor(total, total, term, nl.add, engine=nisa.engine.gpsimd)


def new_counter(first: int) -> nl.NkiTensor:
    """The position of a rolled loop, in every partition. Its own index allows no arithmetic."""
    counter = nl.ndarray((128, 1), nl.int32)
    nisa.memset(counter, first)
    return counter


def advance(counter: nl.NkiTensor, step: int) -> None:
    nisa.tensor_tensor(counter, counter, new_counter(step), nl.add, engine=nisa.engine.gpsimd)


def run_time_offset(counters: list[nl.NkiTensor], strides: list[int], first: int) -> nl.NkiTensor:
    offset = nl.ndarray((1, 1), nl.int32)
    nisa.memset(offset, first, engine=nisa.engine.gpsimd)
    for i in range(len(counters)):
        add_multiple(offset, counters[i][0:1], strides[i])
    return offset


def require(valid: nl.NkiTensor, tests: nl.NkiTensor) -> None:
    """Clear the rows of the column `valid` in which a test has failed."""
    passed = nl.ndarray(valid.shape, nl.float32)
    nisa.tensor_reduce(passed, nl.minimum, tests, axis=1)
    nisa.tensor_tensor(valid, valid, passed, nl.minimum)
