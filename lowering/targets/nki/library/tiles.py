"""What generated kernels and the other routines do in more than an instruction or two."""

import nki.isa as nisa
import nki.language as nl

QUADRANT = 32  # a shuffle stays within so many partitions


def spare_engine() -> nisa.engine:
    """Where copies and scalings go: off the vector engine, which has the most to do."""
    if nisa.get_nc_version() == nisa.nc_version.gen2:
        return nisa.engine.vector
    return nisa.engine.scalar


def filled(shape: tuple[int, ...], value: float) -> nl.NkiTensor:
    tile = nl.ndarray(shape, nl.float32)
    nisa.memset(tile, value, engine=nisa.engine.gpsimd)
    return tile


def load_spaced(tile: nl.NkiTensor, source: nl.NkiTensor, count: int, spacing: int) -> None:
    """Fill a tile from runs that hold `count` of its elements each, `spacing` apart."""
    rows, runs, span = tile.shape[0], tile.shape[1] // count, (count - 1) * spacing + 1
    whole = nl.ndarray((rows, runs * span), tile.dtype)
    nisa.dma_copy(whole, source)
    wanted = whole.ap([[runs * span, rows], [span, runs], [spacing, count]])
    nisa.tensor_copy(tile, wanted, engine=spare_engine())


def as_rows(column: nl.NkiTensor, count: int) -> nl.NkiTensor:
    """A column of finite float32, as each of `count` rows in PSUM."""
    repeated = nl.ndarray((column.shape[0], count), nl.float32)
    nisa.tensor_copy(repeated, column.broadcast(1, count), engine=spare_engine())
    result = nl.ndarray((count, column.shape[0]), nl.float32, nl.psum)
    nisa.nc_transpose(result, repeated)
    return result


def equals(keys: list[nl.NkiTensor], dtype: str) -> list[nl.NkiTensor]:
    """Which elements agree in all of some float32 tiles, as a matrix of 0 and 1 for each column.

    That of column `c` compares element `[i, c]` with `[j, d]` at `[i, d * rows + j]`.
    """
    rows, columns = keys[0].shape
    matrices = []
    for n in range(len(keys)):
        others = nl.ndarray((rows, columns * rows), nl.float32)
        for c in range(columns):
            turned = as_rows(keys[n][:, nl.ds(c, 1)], rows)
            nisa.tensor_copy(others[:, nl.ds(c * rows, rows)], turned, engine=spare_engine())
        for c in range(columns):
            own = keys[n][:, nl.ds(c, 1)]
            if n == 0:
                matrices.append(nl.ndarray(others.shape, dtype))
                nisa.tensor_scalar(matrices[c], others, nl.equal, own)
            else:
                same = matrices[c]
                nisa.scalar_tensor_tensor(same, others, nl.equal, own, nl.multiply, same)
    return matrices


def triangle(square: nl.NkiTensor, side: int) -> nl.NkiTensor:
    """What lies above the diagonal for a `side` of 1, or below it for -1. The rest is 0."""
    result = nl.ndarray(square.shape, square.dtype)
    nisa.affine_select(result, [[side, square.shape[1]]], -side, square, 0.0, cmp_op=nl.greater)
    return result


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


def write_flags(flags: nl.NkiTensor, valid: nl.NkiTensor, traps: bool) -> None:
    """Copy the column `valid` to this core's share of `flags`.

    With `traps` a zero is sent past their end instead. That is a runtime error on the chip, so the
    host learns of it without waiting to read the flags.
    """
    core, count = nl.program_id(0), 128 * flags.shape[0]
    if traps:
        offsets = nl.ndarray((128, 1), nl.int32)
        nisa.iota(offsets, [[0, 1]], offset=count + 128 * core, channel_multiplier=1)
        nisa.scalar_tensor_tensor(offsets, valid, nl.multiply, -1.0 * count, nl.add, offsets)
        nisa.dma_copy(flags.reshape((count,)).ap([[1, 128], [1, 1]], vector_offset=offsets), valid)
    else:
        nisa.dma_copy(flags[core], valid)
