"""Matrix products. A factor is a list of tiles, each with 128 steps of the depth as partitions."""

import nki.isa as nisa
import nki.language as nl

from lowering.targets.nki.library.tiles import as_rows, equals, spare_engine, triangle
from lowering.targets.nki.library.transposes import load_transposed, transposed

_TAKEN = 1e9  # beyond any matrix's number
_TRANSFER_WIDTH = 4096  # elements in each partition
_LONG_RUN = 8  # tiles, whose depth a transpose reads at nearly full speed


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


def integer_matmul(
    result: nl.NkiTensor,
    stationary: list[nl.NkiTensor],
    moving: list[nl.NkiTensor],
    add: bool,
    steps: int,
) -> None:
    """Into int32. Sums of so many `steps` are exact in PSUM, and GpSimd adds those up."""
    for first in range(0, len(moving), steps):
        left, right = [], []
        for step in range(first, min(first + steps, len(moving))):
            left.append(stationary[step])
            right.append(moving[step])
        if first == 0 and not add:
            matmul(result, left, right, False)
        else:
            part = nl.ndarray(result.shape, nl.int32)
            matmul(part, left, right, False)
            nisa.tensor_tensor(result, result, part, nl.add, engine=nisa.engine.gpsimd)


def load_factor(source: nl.NkiTensor, is_transposed: bool, dtype: str) -> list[nl.NkiTensor]:
    """From a `[depth, width]` window on HBM, or its transpose, several tiles in each transfer."""
    depth, width = source.shape[1 if is_transposed else 0], source.shape[0 if is_transposed else 1]
    most = max(_LONG_RUN if is_transposed else 1, _TRANSFER_WIDTH // width)
    tiles, start = [], 0
    while start < depth:
        rows, count = min(128, depth - start), max(1, min(most, (depth - start) // 128))
        blocks, span = nl.ndarray((rows, count, width), source.dtype), nl.ds(start, rows * count)
        if not is_transposed:
            nisa.dma_copy(blocks, source[span, :].reshape_dim(0, (count, rows)).permute((1, 0, 2)))
        elif nisa.get_nc_version() != nisa.nc_version.gen2:
            nisa.dma_transpose(blocks, source[:, span].reshape_dim(1, (count, rows)), (2, 1, 0))
        else:
            for i in range(count):
                load_transposed(blocks[:, i, :], source[:, nl.ds(start + i * rows, rows)])
        for i in range(count):
            tiles.append(blocks.view(dtype)[:, i, :])
            if dtype != source.dtype:
                nisa.tensor_copy(blocks.view(dtype)[:, i, :], blocks[:, i, :])
        start += rows * count
    return tiles


def empty_factor(depth: int, width: int, dtype: str) -> list[nl.NkiTensor]:
    tiles = []
    for start in range(0, depth, 128):
        tiles.append(nl.ndarray((min(128, depth - start), width), dtype))
    return tiles


def turn_into(factor: list[nl.NkiTensor], first: int, tile: nl.NkiTensor) -> None:
    """Fill a factor's columns from `first` on with the rows of a tile."""
    rows, depth = tile.shape
    for start in range(0, depth, 128):
        block = transposed(tile[:, start : min(start + 128, depth)])
        target = factor[start // 128][:, nl.ds(first, rows)]
        nisa.tensor_copy(target, block, engine=spare_engine())


def distinct_choices(choices: nl.NkiTensor) -> nisa.VirtualRegister:
    """How many different numbers a float32 column holds."""
    rows = choices.shape[0]
    is_first = nl.ndarray((rows, 1), nl.float32)
    nisa.tensor_reduce(is_first, nl.add, triangle(equals([choices], nl.float32)[0], -1), axis=1)
    nisa.tensor_scalar(is_first, is_first, nl.equal, 0.0)
    total = nl.ndarray((1, 1), nl.float32, nl.psum)
    nisa.nc_matmul(total, is_first, is_first, accumulate=False)
    count = nl.ndarray((1, 1), nl.int32)
    nisa.tensor_copy(count, total)
    register = nisa.register_alloc()
    nisa.register_load(register, count)
    return register


def all_choices(choices: nl.NkiTensor) -> nl.NkiTensor:
    """For `next_choice`: the whole column, in every partition."""
    pending = nl.ndarray((128, choices.shape[0]), nl.float32)
    nisa.tensor_copy(pending, as_rows(choices, 128))
    return pending


def next_choice(pending: nl.NkiTensor) -> nl.NkiTensor:
    """Takes the lowest out, and returns it as the int32 counter of a rolled loop."""
    lowest = nl.ndarray((128, 1), nl.float32)
    nisa.tensor_reduce(lowest, nl.minimum, pending, axis=1)
    is_lowest = nl.ndarray(pending.shape, nl.uint8)
    nisa.tensor_scalar(is_lowest, pending, nl.equal, lowest)
    nisa.tensor_copy_predicated(pending, _TAKEN, is_lowest)
    counter = nl.ndarray((128, 1), nl.int32)
    nisa.tensor_copy(counter, lowest)
    return counter


def keep_chosen(
    sums: nl.NkiTensor, found: nl.NkiTensor, choices: nl.NkiTensor, matrix: nl.NkiTensor, add: bool
) -> None:
    """Write, or `add`, to `sums` the rows of a product that chose this matrix."""
    rows, width = sums.shape
    is_chosen = nl.ndarray((rows, 1), nl.uint8)
    nisa.tensor_tensor(is_chosen, choices, matrix[0:rows], nl.equal)
    if add:  # integers go to GpSimd by default, where they are exact
        nisa.tensor_tensor(found, found, sums, nl.add)
    nisa.tensor_copy_predicated(sums, found, is_chosen.broadcast(1, width))
